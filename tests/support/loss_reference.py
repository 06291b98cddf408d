"""The losses by their definitions, in NumPy."""

import numpy as np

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
            positives = [positives[row[positives].argmax()] if len(positives) else a]
        for p in positives:
            if rule == "lifted":
                exponents = margin - np.concatenate([row[others], distances[p, negatives[p]]])
                crowding = np.logaddexp.reduce(exponents)
                slope = max(row[p] + crowding, 0)
                term, shares = slope**2 / 2, weights[a] * slope * np.exp(exponents - crowding)
                slopes[a, others] -= shares[: len(others)]
                slopes[p, negatives[p]] -= shares[len(others) :]
            else:
                beyond = others[row[others] > row[p]] if rule == "semihard" else others
                n = beyond[row[beyond].argmin()] if len(beyond) else others[row[others].argmax()]
                gap = (row[p] if p != a else 0) - row[n]
                term = np.logaddexp(gap, 0) if rule == "soft_hard" else max(gap + margin, 0)
                slope = np.exp(gap - term) if rule == "soft_hard" else term > 0
                slopes[a, n] -= weights[a] * slope
            slopes[a, p] += weights[a] * slope
            total, count = total + weights[a] * term, count + 1
    return total / count, slopes / count


def euclidean_mining(rule, labels, x, margin, weights=None):
    """The loss, and its gradient by the points."""
    distances = np.array([np.sqrt(np.sum((x - point) ** 2, 1)) for point in x]).reshape(
        len(x), len(x)
    )
    loss, slopes = mining_loss(rule, labels, distances, margin, weights)
    pulls = np.where(distances > 0, (slopes + slopes.T) / np.where(distances > 0, distances, 1), 0)
    return loss, pulls.sum(1)[:, None] * x - pulls @ x
