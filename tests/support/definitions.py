"""The compressors' definitions in plain NumPy, against which the core's results are compared."""

import numpy as np

MASK = 2**64 - 1


class Side:
    """One partition's compressor, on a host or on the server.

    `params` is a dict as `Compression.from_params` takes it, and `mu` is the momentum.
    """

    def __init__(self, params, mu=0.0):
        self.params, self.mu = params, np.float32(mu)
        self.words = [params.get("seed")] * 2
        self.error, self.momentum, self.rate = np.float32(0), np.float32(0), None

    def draws(self, count):
        """The next numbers of the xorshift128+ stream."""
        found = []
        for _ in range(count):
            first, second = self.words
            first ^= first << 23 & MASK
            self.words = second, first ^ first >> 17 ^ second ^ second >> 26
            found.append(sum(self.words) & MASK)
        return found

    def quantize(self, x):
        """Q(x): the values that decoding the payload gives."""
        name, k, n = self.params["compressor"], self.params.get("k"), len(x)
        if name == "onebit":
            scale = np.abs(x).mean(dtype=float) if self.params.get("scaling") else 1
            return np.where(x < 0, -scale, scale)
        if name == "dithering":
            x = x.astype(float)
            norm = np.linalg.norm(x, 2 if self.params.get("normalize") == "l2" else np.inf)
            natural = self.params.get("partition") == "natural"
            levels = np.r_[0, 2.0 ** np.arange(1 - k, 1)] if natural else np.arange(k + 1) / k
            y = np.abs(x) / np.float32(norm)
            low = np.minimum(np.searchsorted(levels, y, "right") - 1, k - 1)
            chance = (y - levels[low]) / (levels[low + 1] - levels[low])
            up = np.array(self.draws(n), float) < 2.0**64 * chance
            return levels[low + up] * np.sign(x) * np.float32(norm)
        k = k if k >= 1 else max(1, int(k * n))
        if name == "topk":
            chosen = np.argsort(-np.abs(x), kind="stable")[:k]
        else:
            assert name == "randomk", f"{name} has no definition"
            chosen = [draw % n for draw in self.draws(k)]
        return np.where(np.isin(np.arange(n), chosen), x, 0)

    def __call__(self, gradient, rate=1):
        """One step: momentum, error feedback and Q. Returns the values that are sent."""
        if self.mu:
            self.momentum = self.mu * self.momentum + gradient
            gradient = gradient + self.mu * self.momentum
        if self.params.get("ef"):
            gradient = gradient + self.error * np.float32((self.rate or rate) / rate)
        sent = self.quantize(gradient).astype(np.float32)
        self.error, self.rate = gradient - sent, rate
        return sent


class Job:
    """A compressed sum of one partition. Call it with each host's sum of its ranks."""

    def __init__(self, params, hosts, mu=0.0):
        self.hosts, self.server = [Side(params, mu) for _ in range(hosts)], Side(params)

    def __call__(self, sums_of_hosts, rate=1):
        pairs = zip(self.hosts, sums_of_hosts, strict=True)
        sent = sum(host(np.float32(own).ravel(), rate) for host, own in pairs)
        return self.server(sent, rate).reshape(np.shape(sums_of_hosts[0]))
