"""The SIMD targets of the library that this machine can run."""

from pathlib import Path

_FLAGS = {
    "SSE2": {"sse2"},
    "SSE4": {"sse4_2", "aes", "pclmulqdq"},
    "AVX2": {"avx2", "fma", "f16c", "bmi2"},
    "AVX3": {"avx512f", "avx512vl", "avx512dq", "avx512bw"},
    "AVX3_DL": {"avx512_vnni", "avx512_vbmi2", "avx512_bitalg", "vaes", "gfni"},
    "AVX3_ZEN4": {"avx512_bf16", "avx512_vbmi2", "gfni"},
    "NEON_WITHOUT_AES": {"asimd"},
}


def supported_targets():
    """The best comes last."""
    present = set(Path("/proc/cpuinfo").read_text().split())
    return [target for target, flags in _FLAGS.items() if flags <= present]
