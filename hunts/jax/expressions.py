"""What the `jax` hunt computes: groups of expressions, over the arrays that `arguments` makes.

| name | what it is |
|---|---|
| `x`, `y` | matrices of `a` by `b` |
| `w` | a matrix of `b` by `a` |
| `v` | a vector of `a` |
| `i` | `a` indices of rows |
| `at` | one index of a row |
| `n` | the number of shards |
"""

from typing import Any

import numpy

OPERATIONS = {
    "slice": ["x[1:]", "x[::2]", "x[:-n, 1:-1]", "x[n + 1 :: -1]", "v[n:]"],
    "dynamic_slice": [
        "lax.dynamic_slice_in_dim(x, at, a - n)",
        "lax.dynamic_slice_in_dim(x, at, n)",
        "lax.dynamic_slice(v, [at], [a - n])",
        "lax.dynamic_slice(x, [at, at], [a // 2, b // 2])",
        "x[at]",
    ],
    "dynamic_update_slice": [
        "lax.dynamic_update_slice_in_dim(x, y[:n], at, 0)",
        "lax.dynamic_update_slice_in_dim(x, y[:1], at, 0)",
        "lax.dynamic_update_slice(x, y[1:, :-1], [at, at])",
        "lax.dynamic_update_slice(x, y[:3], [a - 2, 0])",
    ],
    "gather": [
        "x[i]",
        "x.at[i].get(mode='fill', fill_value=-1)",
        "jnp.take(x, i, axis=1, mode='clip')",
        "jnp.take(v, i, mode='wrap')",
        "x[i, i]",
        "jnp.take_along_axis(x, i[:, None], 1, mode='clip')",
    ],
    "scatter": [
        "x.at[i].add(y)",
        "x.at[i].set(7, mode='drop')",
        "x.at[i].max(y, mode='clip')",
        "x.at[at].set(y[0])",
        "x.at[jnp.arange(a), i].add(v, mode='drop')",
        "x.at[1:-1].multiply(2)",
    ],
    "segments": [
        "jax.ops.segment_sum(x, i, a)",
        "jax.ops.segment_max(x, i, n)",
        "jnp.bincount(i, v, length=a)",
        "jax.nn.one_hot(i, a) @ x",
    ],
    "pad": [
        "jnp.pad(x, ((1, n), (0, 0)), constant_values=3)",
        "jnp.pad(x, n, mode='reflect')",
        "jnp.pad(x, ((n, n), (1, 1)), mode='wrap')",
        "lax.pad(x, jnp.ones((), x.dtype), [(-1, 1, 0), (0, 0, 1)])",
        "lax.pad(x, jnp.ones((), x.dtype), [(-n, -n, 1), (0, 0, 0)])",
    ],
    "join": [
        "jnp.concatenate([x, y])",
        "jnp.concatenate([x[1:], y[:1]])",
        "jnp.concatenate([x, v[:, None], y[:, 1:]], 1)",
        "jnp.stack([x, y], 1)",
        "jnp.split(x, [1, a - 1])[1]",
    ],
    "reshape": [
        "x.ravel()",
        "x.reshape(b, a)",
        "x.reshape(-1, n, b).swapaxes(0, 1)",
        "x[1:].reshape(b, -1)",
        "x[:, 1:].T.ravel()",
    ],
    "move": [
        "jnp.roll(x, 1, 0)",
        "jnp.roll(x, at, 0)",
        "jnp.roll(x, -a - n, 1)",
        "x[1:][::-1]",
        "jnp.rot90(x)",
    ],
    "repeat": ["jnp.tile(x, (2, 1))", "jnp.repeat(x, 3, 0)", "jnp.outer(v, v)", "jnp.kron(x[:2], y[:, :2])"],
    "reduce": ["x.sum(0)", "x[1:].max(0)", "x[1:, 1:].min()", "(x[1:] / 9).prod(0)", "x.var(0, where=y > 0)"],
    "search": [
        "x[1:].argmax(0)",
        "(x > 0).argmin(1)",
        "jnp.searchsorted(jnp.sort(v), x)",
        "jnp.nonzero(v > 0, size=a)[0]",
        "jnp.unique(i, size=a)",
    ],
    "cumulative": [
        "x.cumsum(0)",
        "lax.cummax(x[1:], 0, reverse=True)",
        "lax.associative_scan(jnp.add, x)",
        "jnp.diff(x, 2, 0)",
    ],
    "sort": ["jnp.sort(x, 0)", "jnp.sort(v[1:])", "jnp.argsort(i)", "jnp.median(x, 0)", "jnp.argsort(-x, 1)"],
    "top_k": [
        "lax.top_k(x, 2)[0]",
        "lax.top_k(x[:, 1:], n)[1]",
        "lax.top_k(v, a - 1)[0]",
        "lax.top_k(i, 2)[1]",
    ],
    "product": [
        "x @ w",
        "x[:, 1:] @ w[1:]",
        "jnp.einsum('ij,ij->i', x, y)",
        "jnp.einsum('ij,kj,ki->j', x, y, x @ w)",
        "lax.ragged_dot(x, jnp.stack([w, -w]), jnp.array([3, a - 3]))",
    ],
    "convolution": [
        "lax.conv(x[None, None], y[None, None, :3, :3], (1, 1), 'SAME')[0, 0]",
        "lax.conv(x[None, None], y[None, None, :2, :3], (2, 3), 'VALID')[0, 0]",
        "lax.conv_general_dilated(x[None], jnp.stack([w[:n], -w[:n]], 2), (1,), [(3, 0)], None, (2,))[0]",
        "lax.conv_general_dilated(x[None], y[:, None, :3], (1,), 'SAME', feature_group_count=a)[0]",
        "lax.conv_transpose(x[None], jnp.stack([w, -w, w]), (2,), 'SAME')[0]",
    ],
    "window": [
        "lax.reduce_window(x, -jnp.inf, lax.max, (3, 2), (2, 1), 'SAME')",
        "lax.reduce_window(x, 0.0, lax.add, (n + 1, 1), (1, 1), 'VALID')",
        "lax.reduce_window(x, 0.0, lax.add, (2, 2), (3, 1), [(2, 1), (0, 1)], (2, 1), (1, 2))",
        "jax.image.resize(x, (a + n, b - n), 'linear')",
    ],
    "normalise": [
        "jax.nn.softmax(x[1:], 0)",
        "jax.nn.logsumexp(x, 0, where=y > 0)",
        "jax.nn.standardize(x, 0)",
        "jax.nn.dot_product_attention(*[x[:, None] / 9] * 2, y[:, None], is_causal=True)[:, 0]",
    ],
    "triangle": [
        "jnp.tril(x, -1)",
        "jnp.diagonal(x, 1)",
        "jnp.diag(v)",
        "jnp.trace(x)",
        "x * jnp.eye(a, b, 1)",
    ],
    "linear algebra": [
        "jnp.linalg.cholesky(x @ x.T + 999 * jnp.eye(a))",
        "jnp.linalg.solve(x @ w + 9999 * jnp.eye(a), 999 * y)",
        "jnp.linalg.norm(x[1:], jnp.inf, 0)",
        "jnp.fft.fft(x, axis=0).real",
        "jnp.fft.irfft(jnp.fft.rfft(x), b)",
    ],
    "random": [
        "x + jax.random.normal(jax.random.key(1), x.shape)",
        "x[1:] * jax.random.bernoulli(jax.random.key(1), 0.5, (a - 1, b))",
        "jax.random.permutation(jax.random.key(1), x)",
        "jax.random.categorical(jax.random.key(1), x)",
    ],
    "loop": [
        "lax.scan(lambda c, row: (c / 2 + row, c), y[0], x, reverse=True)[1]",
        "lax.fori_loop(0, a + 1, lambda k, c: c.at[k].add(y[k]), x)",
        "lax.cond(at > 0, lambda: x[::-1], lambda: x * 2)",
        "lax.map(lambda row: row * row.sum(), x, batch_size=n + 1)",
        "jax.checkpoint(lambda c: jnp.sin(c).cumsum(0))(x)",
    ],
    "vmap": [
        "jax.vmap(lambda row, k: lax.dynamic_slice(row, [k], [2]))(x, i)",
        "jax.vmap(lambda row, k: lax.dynamic_update_slice(row, row[:2], [k]))(x, i)",
        "jax.vmap(jnp.roll)(x, i)",
        "jax.vmap(lambda column: column[i], 1)(x)",
    ],
}

# Of one device's blocks, `x` and `y`. `axis` names all of the mesh, or one of its two dimensions.
COLLECTIVES = {
    "psum": ["lax.psum(x, axis) * y", "lax.pmean(x * y, axis) + x", "lax.psum(1, axis) * x"],
    "pmax": ["lax.pmax(lax.stop_gradient(x), axis) - y", "lax.pmin(lax.stop_gradient(x), axis) * y"],
    "all_gather": [
        "lax.all_gather(x, axis, tiled=True) * y[0]",
        "lax.all_gather(x, axis, axis=1)[:, -1] * y",
        "lax.all_gather(x, axis, axis=1, tiled=True) * y[:, :1]",
    ],
    "psum_scatter": [
        "lax.psum_scatter(x * y, axis, scatter_dimension=1, tiled=True)",
        "lax.psum_scatter(jnp.stack([x * k for k in range(n)]), axis)",
    ],
    "all_to_all": [
        "lax.all_to_all(x * y, axis, 1, 0, tiled=True)",
        "lax.all_to_all(x * y, axis, 1, 1, tiled=True)",
        "lax.all_to_all(jnp.stack([x * k + y for k in range(n)]), axis, 0, 1).sum(2)",
    ],
    "ppermute": [
        "lax.ppermute(x, axis, [(k, (k + 1) % n) for k in range(n)]) * y",
        "lax.pshuffle(x, axis, list(range(n))[::-1]) * y",
        "x * lax.axis_index(axis)",
    ],
    "collectives in a loop": [
        "lax.scan(lambda c, row: (c / 2 + lax.psum(row, axis), c), y[0], x)[1]",
        "jax.vmap(lambda row: lax.pmean(row, axis))(x) * y",
        "jax.checkpoint(lambda c: jnp.sin(lax.psum(c, axis)) * y)(x)",
    ],
}


def arguments(shards: int, rows_each: int, indices: str, seed: int) -> dict[str, Any]:
    """The values of an array are all different, so that no sort and no maximum has a tie."""
    generator, a, b = numpy.random.default_rng(seed), shards * rows_each, shards * 2

    def values(*shape: int) -> Any:
        count = numpy.prod(shape)
        return (generator.permutation(count).reshape(shape) * 16 / count - 7.9).astype(numpy.float32)

    low, high, one = {
        "inside": (0, b, 1),
        "last": (a - 2, a, a - 1),
        "past the end": (0, 2 * a, a + 1),
        "negative": (-b, b, -2),
        "before the start": (-2 * a, a, -a - 1),
    }[indices]
    found = {"i": generator.integers(low, high, a, numpy.int32), "at": numpy.int32(one)}
    return {"x": values(a, b), "y": values(a, b), "w": values(b, a), "v": values(a), **found}
