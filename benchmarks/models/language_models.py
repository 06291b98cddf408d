"""keras-hub's language models before and after `fuse`: that they agree, and how much they gain.

Five are small and have random weights. T5-small has its real ones, and translates.
`make bench-keras-hub` installs keras-hub and runs this.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from keras_hub import models
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tf_normops
from benchmarks.common.gains import gain_and_limit, leave_out_normalizations
from benchmarks.common.table import chosen
from benchmarks.common.timing import Runner

BATCH, LENGTH, PROMPT = 8, 64, 16
SMALL = {
    "vocabulary_size": 2000,
    "num_layers": 4,
    "num_query_heads": 4,
    "num_key_value_heads": 2,
    "hidden_dim": 256,
    "intermediate_dim": 704,
}
T5 = "google-t5/t5-small"
SENTENCE = "translate English to German: The house is small, but the garden is very beautiful."

Inputs = dict[str, np.ndarray]


def small_model(name: str, policy: str, **options: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    backbone = getattr(models, f"{name}Backbone")(**SMALL, **options, dtype=policy)
    random = np.random.default_rng(0)
    for weight in backbone.weights:
        if weight.ndim == 1:  # or a scale would still be all ones, or all zeros
            weight.assign_add(random.normal(0, 0.2, weight.shape))
    return getattr(models, f"{name}CausalLM")(backbone, preprocessor=None)


def random_tokens() -> tuple[Inputs, Inputs]:
    """A whole batch, and the same as prompts."""
    tokens = np.random.default_rng(0).integers(1, 2000, (BATCH, LENGTH), np.int32)
    mask = np.ones(tokens.shape, bool)
    whole = {"token_ids": tokens, "padding_mask": mask}
    return whole, whole | {"padding_mask": mask & (np.arange(LENGTH) < PROMPT)}


def t5_small(policy: str) -> keras.Model:
    """keras-hub has no converter for this checkpoint."""
    backbone = models.T5Backbone(32128, 6, 8, 512, 2048, use_gated_activation=False, dtype=policy)
    stored = load_file(hf_hub_download(T5, "model.safetensors"))
    backbone.token_embedding.embeddings.assign(stored["shared.weight"])
    for side in ("encoder", "decoder"):
        final_norm = getattr(backbone, f"{side}_layer_norm")
        final_norm.weight.assign(stored[f"{side}.final_layer_norm.weight"])
        for number, block in enumerate(getattr(backbone, f"{side}_transformer_layers")):
            _load_t5_block(block, stored, f"{side}.block.{number}.layer")
    return models.T5Seq2SeqLM(backbone, preprocessor=None)


def _load_t5_block(block: Any, stored: Inputs, prefix: str) -> None:
    attentions = {"self": "SelfAttention"}
    if block.is_decoder:
        attentions["cross"] = "EncDecAttention"
    for number, (kind, stored_name) in enumerate(attentions.items()):
        attention = getattr(block, f"{kind}_attention")
        for part in ("query", "key", "value", "output"):
            kernel = stored[f"{prefix}.{number}.{stored_name}.{part[0]}.weight"]
            getattr(attention, f"{part}_projector").kernel.assign(kernel.T)
        if attention.use_relative_attention_bias:
            bias = stored[f"{prefix}.{number}.{stored_name}.relative_attention_bias.weight"]
            attention.relative_attention_bias.assign(bias)
        norm = getattr(block, f"{kind}_attention_layer_norm")
        norm.weight.assign(stored[f"{prefix}.{number}.layer_norm.weight"])
    last = f"{prefix}.{len(attentions)}"
    block.layer_norm.weight.assign(stored[f"{last}.layer_norm.weight"])
    block.input_projector.kernel.assign(stored[f"{last}.DenseReluDense.wi.weight"].T)
    block.output_projector.kernel.assign(stored[f"{last}.DenseReluDense.wo.weight"].T)


def t5_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(T5, "tokenizer.json"))


def t5_tokens() -> tuple[Inputs, Inputs]:
    tokens = np.tile(np.int32(t5_tokenizer().encode(SENTENCE).ids), (BATCH, 1))
    mask = np.ones(tokens.shape, bool)
    source = {"encoder_token_ids": tokens, "encoder_padding_mask": mask}
    start = mask & (np.arange(tokens.shape[1]) == 0)
    whole = source | {"decoder_token_ids": tokens, "decoder_padding_mask": mask}
    return whole, source | {"decoder_token_ids": tokens * 0, "decoder_padding_mask": start}


class Case(NamedTuple):
    make: Callable[[str], keras.Model]
    inputs: Callable[[], tuple[Inputs, Inputs]] = random_tokens


CASES = {
    "Llama": Case(partial(small_model, "Llama")),
    "Mistral": Case(partial(small_model, "Mistral")),
    "Gemma": Case(partial(small_model, "Gemma", head_dim=64)),
    "Qwen": Case(partial(small_model, "Qwen")),
    "Phi-3": Case(partial(small_model, "Phi3")),
    "T5-small": Case(t5_small, t5_tokens),
}


class Work(NamedTuple):
    gradients: Runner
    predict: Runner
    generate: Runner


def work_of(model: keras.Model, whole: Inputs, prompts: Inputs) -> Work:
    model.compile(sampler="greedy", jit_compile=False)
    side = "decoder_" if "decoder_token_ids" in whole else ""
    targets = np.roll(whole[f"{side}token_ids"], -1, 1)

    @tf.function
    def gradients() -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            logits = tf.cast(model(whole), tf.float32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits))
        return [*map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))]

    return Work(
        gradients,
        lambda: model.predict_on_batch(whole),
        lambda: model.generate(prompts, stop_token_ids=None)[f"{side}token_ids"],
    )


def difference(found: Any, expected: Any) -> float:
    """As a share of the expected result's length."""
    found, expected = (
        np.concatenate([np.ravel(part).astype(np.float64) for part in tf.nest.flatten(result)])
        for result in (found, expected)
    )
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def compare(name: str, case: Case) -> None:
    inputs = case.inputs()
    plain, fused, bare = (case.make("float32") for _ in range(3))
    leave_out_normalizations(bare)
    work = {"Keras": work_of(plain, *inputs), "fused": work_of(fused, *inputs)}
    work["none"] = work_of(bare, *inputs)
    work["fused"].generate()  # so that fuse has a trace to renew
    count = tf_normops.fuse(fused)

    expected, found = ([run() for run in work[side]] for side in ("Keras", "fused"))
    errors = [difference(*pair) for pair in zip(found[:2], expected[:2], strict=True)]
    assert max(errors) < 1e-4, errors
    np.testing.assert_array_equal(found[2], expected[2])
    gains = [gain_and_limit({side: runs[i] for side, runs in work.items()}) for i in range(3)]
    cells = [name, count, *gains, *(f"{error:.0e}" for error in errors)]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if name == "T5-small":
        text = t5_tokenizer().decode(found[2][0, 1:].tolist(), skip_special_tokens=False)
        print(f"\nT5-small says: {text.partition('</s>')[0]}")


def compare_in_16_bits(name: str, case: Case, policy: str) -> None:
    """The fused model's logits keep their dtype, and are about as near to those of float32."""
    whole, _ = case.inputs()
    whole = {key: value[:1] for key, value in whole.items()}
    truth = case.make("float32")(whole)
    model = case.make(policy)
    before = model(whole)
    assert tf_normops.fuse(model)
    after = model(whole)
    errors = difference(before, truth), difference(after, truth)
    assert after.dtype == before.dtype and errors[1] < 1.25 * errors[0], errors
    print(f"- {name}: {errors[0]:.1e} before, {errors[1]:.1e} after", flush=True)


def main() -> None:
    cases = {name: case for name, case in CASES.items() if chosen(name)}
    print("Keras's time over the fused model's, and in brackets over that with no normalisation.\n")
    print("| Model | Norms | Gradients | Predict | Generate | Gradients off by | Logits off by |")
    print("|---|" + "--:|" * 6)
    for name, case in cases.items():
        compare(name, case)
    print("\nHow far the logits under mixed_bfloat16 are from those of float32:\n")
    for name, case in cases.items():
        compare_in_16_bits(name, case, "mixed_bfloat16")


if __name__ == "__main__":
    main()
