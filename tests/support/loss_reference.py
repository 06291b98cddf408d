"""The losses by their definitions, in NumPy."""

import numpy as np
from reference import stored

RULES = ("semihard", "hard", "soft_hard", "lifted")


def mining_loss(rule, labels, distances, margin, weights=None):
    """The loss, and its derivative by each distance."""
    size, distances = len(labels), np.asarray(distances, float)
    weights = np.ones(size) if weights is None else weights
    present = np.flatnonzero(weights)
    negatives = {a: present[labels[present] != labels[a]] for a in present}
    total, count, slopes = 0.0, 0, np.zeros((size, size))
    if len(set(labels[present])) in (1, len(present)):
        return total, slopes
    for a in present:
        row, others = distances[a], negatives[a]
        positives = present[(labels[present] == labels[a]) & (present != a)]
        if rule in ("hard", "soft_hard"):
            positives = positives[[row[positives].argmax()]] if len(positives) else np.array([a])
        if rule == "lifted":
            for p in positives:
                exponents = margin - np.concatenate([row[others], distances[p, negatives[p]]])
                soft_maximum = np.logaddexp.reduce(exponents)
                slope = max(row[p] + soft_maximum, 0)
                shares = weights[a] * slope * np.exp(exponents - soft_maximum)
                slopes[a, others] -= shares[: len(others)]
                slopes[p, negatives[p]] -= shares[len(others) :]
                slopes[a, p] += weights[a] * slope
                total += weights[a] * slope**2 / 2
        else:
            chosen = others[_chosen_negatives(rule, row[positives], row[others])]
            gaps = np.where(positives == a, 0, row[positives]) - row[chosen]
            terms = np.logaddexp(gaps, 0) if rule == "soft_hard" else np.maximum(gaps + margin, 0)
            term_slopes = weights[a] * (np.exp(gaps - terms) if rule == "soft_hard" else terms > 0)
            np.subtract.at(slopes[a], chosen, term_slopes)
            slopes[a, positives] += term_slopes
            total += weights[a] * terms.sum()
        count += len(positives)
    return total / count, slopes / count


def _chosen_negatives(rule, to_positives, to_negatives):
    """For each positive the nearest negative, or the nearest beyond it and else the farthest.

    A tie goes to the first.
    """
    if rule != "semihard":
        return np.full(len(to_positives), to_negatives.argmin())
    order = np.argsort(to_negatives, kind="stable")
    first_beyond = np.searchsorted(to_negatives[order], to_positives, side="right")
    return np.append(order, to_negatives.argmax())[first_beyond]


def euclidean_mining(rule, labels, x, margin, weights=None):
    """The loss, and its gradient by the points."""
    distances = np.array([np.sqrt(np.sum((x - point) ** 2, 1)) for point in x]).reshape(
        len(x), len(x)
    )
    loss, slopes = mining_loss(rule, labels, distances, margin, weights)
    pulls = np.where(distances > 0, (slopes + slopes.T) / np.where(distances > 0, distances, 1), 0)
    return loss, pulls.sum(1)[:, None] * x - pulls @ x


def logsumexp(logits, axis):
    return np.logaddexp.reduce(logits, axis, initial=-np.inf)


def logsumexps(x, y, bias, x_ids, y_ids, row_mask, drows, dcolumns):
    """The rows' and the columns' results, and then dx, dy and dbias."""
    logits = np.where(x_ids[:, None] == y_ids, -np.inf, x @ y.T)
    by_rows, by_columns = logits + bias, np.where(row_mask[:, None], logits, -np.inf)
    rows, columns = logsumexp(by_rows, 1), logsumexp(by_columns, 0)
    row_weights = np.exp(by_rows - np.nan_to_num(rows, neginf=0)[:, None]) * drows[:, None]
    weights = row_weights + np.exp(by_columns - np.nan_to_num(columns, neginf=0)) * dcolumns
    return rows, columns, weights @ y, weights.T @ x, row_weights.sum(0)


def logsumexp_case(rng, rows, columns, length):
    """Inputs for that, in float32's values, with ids that collide or differ in high bits."""
    x, y, bias, drows, dcolumns = (
        rng.standard_normal(shape, np.float32).astype(float)
        for shape in [(rows, length), (columns, length), columns, rows, columns]
    )
    x_ids, y_ids = (rng.integers(5, size=n) << rng.choice([0, 40]) for n in (rows, columns))
    bias[rng.random(columns) < 0.2] = -np.inf
    return x, y, bias, x_ids, y_ids, rng.random(rows) < 0.8, drows, dcolumns


def check_logsumexps(results, inputs, dtype):
    largest = np.abs(inputs[0] @ inputs[1].T).max(initial=0)
    tolerance = (1e-12 if dtype == "float64" else 1e-5) * (1 + largest)
    for i, (result, expected) in enumerate(zip(results, logsumexps(*inputs), strict=True)):
        size = 1 if i < 2 else np.abs(expected).max(initial=1)
        np.testing.assert_allclose(result, expected, 0, tolerance * size, err_msg=f"result {i}")


def cross_entropy(x, y, scale, bias, offsets, weights, x_ids, y_ids, labels, normalize, dlosses):
    """The losses, and then the gradients of the first six inputs."""
    norms = [np.linalg.norm(side, axis=1, keepdims=True) for side in (x, y)]
    inverses = [np.divide(1, n, np.zeros_like(n), where=n > 0) if normalize else 1 for n in norms]
    x, y = x * inverses[0], y * inverses[1]
    products, is_right = x @ y.T, labels[:, None] == np.arange(len(y))
    logits = np.where(x_ids[:, None] == y_ids, -np.inf, scale * products + bias)
    wrong, has_right = logsumexp(logits, 1), is_right.any(1)
    gaps = wrong - (scale * (products * is_right).sum(1) + offsets)
    losses = np.where(weights == 0, 0, np.where(has_right, np.logaddexp(gaps, 0), wrong))
    dwrong = dlosses * weights * np.where(has_right, np.exp(-np.logaddexp(0, -gaps)), 1)
    shares = np.exp(logits - np.nan_to_num(wrong, neginf=0)[:, None]) * dwrong[:, None]
    dlogits = shares - is_right * dwrong[:, None]
    dpoints = [
        (d - normalize * side * (d * side).sum(1, keepdims=True)) * inverse * scale
        for d, side, inverse in zip([dlogits @ y, dlogits.T @ x], [x, y], inverses, strict=True)
    ]
    dweights = np.where(dlosses == 0, 0, losses) * dlosses  # an empty sum's loss is -inf
    others = (dlogits * products).sum(), shares.sum(0), -dwrong * has_right, dweights
    return weights * losses, *dpoints, *others


def cross_entropy_case(rng, rows, columns, length, dtype):
    """The first nine inputs of that, by name. Some rows are absent, and some have no right key."""
    x, y, bias, x_ids, y_ids, present, offsets, _ = logsumexp_case(rng, rows, columns, length)
    x, y = (stored(side / np.sqrt(length or 1), dtype) for side in (x, y))
    floats = {"x": x, "y": y, "scale": 3.0, "bias": bias, "offsets": offsets}
    floats["weights"] = present * rng.integers(1, 4, rows) / 2
    return floats | {"x_ids": x_ids, "y_ids": y_ids, "labels": rng.integers(-1, columns + 1, rows)}


def check_cross_entropy(results, case, normalize, dlosses, dtype):
    """In bfloat16 the weights of the points may be rounded, and in 16 bits the results are."""
    expected = cross_entropy(**case, normalize=normalize, dlosses=dlosses)
    exact = 1e-12 if dtype == "float64" else 1e-5
    points = {"bfloat16": 2**-7, "float16": 2**-10}.get(dtype, 4 * exact)
    scale = 2**-9 if dtype == "bfloat16" else exact
    tolerances = [4 * exact, points, points, scale, *[4 * exact] * 3]
    sizes = [np.abs(np.nan_to_num(item, posinf=0, neginf=0)).max(initial=1) for item in expected]
    sizes[3] = np.abs(case["weights"] * dlosses).sum() + 1  # dscale is a sum whose terms cancel
    for i, result in enumerate(results):
        np.testing.assert_allclose(
            np.asarray(result, float),
            expected[i],
            0,
            tolerances[i] * sizes[i],
            err_msg=f"result {i}",
        )


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def info_nce(queries, candidates, temperature, symmetric=False):
    logits = unit(queries) @ unit(candidates).T / temperature
    rows = logsumexp(logits, 1) - logits.diagonal()
    return (rows + logsumexp(logits, 0) - logits.diagonal()) / 2 if symmetric else rows


def supcon(labels, x, temperature, weights):
    logits, terms = unit(x) @ unit(x).T / temperature, []
    for a in np.flatnonzero(weights):
        others = (weights != 0) & (np.arange(len(x)) != a)
        if (positives := others & (labels == labels[a])).any():
            terms.append(
                weights[a] * (logsumexp(logits[a, others], 0) - logits[a, positives].mean())
            )
    return np.mean(terms)
