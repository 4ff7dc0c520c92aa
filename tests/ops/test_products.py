"""Matrix products, Einsum, determinants and inverses."""

import numpy as np
import pytest
from harness import F16, F32, F64, I32, I64, MICROSOFT, check, model, node, normal, session


@pytest.mark.parametrize("dtype", [I32, I64, np.uint32, np.uint64, F64])
def test_matmul_is_exact_in_wide_types(random, dtype):
    def draw(*shape):
        return random.integers(0, 2**20 if dtype == F64 else 2**62, shape).astype(dtype)

    weight = draw(7, 3)
    feeds = [
        {"a": draw(*a), "b": draw(*b)} for a, b in (((2, 1, 4, 7), (3, 7, 5)), ((7,), (7,)), ((0, 7), (7, 2)))
    ]
    nodes = [node("MatMul", "a b", "y"), node("MatMul", "a w", "z")]
    check(
        nodes, feeds, "y z", {"w": weight}, expected=lambda f: [f["a"] @ f["b"], f["a"] @ weight], tolerance=0
    )


@pytest.mark.parametrize(("dtype", "flags"), [(F32, 0), (F32, 3), (F16, 2), (F64, 1), (I32, 0)])
def test_gemm(random, dtype, flags):
    def matrix(rows, columns, transposed):
        return normal(random, *((columns, rows) if transposed else (rows, columns)), dtype=dtype, scale=2)

    b = matrix(6, 5, flags & 2)
    feeds = [
        {"a": matrix(m, 6, flags & 1), "c": normal(random, *shape, dtype=dtype, scale=3)}
        for m, shape in ((4, (5,)), (3, (3, 1)), (1, ()), (0, (1, 5)))
    ]

    def expected(feed):
        product = (feed["a"].T if flags & 1 else feed["a"]).astype(F64) @ (b.T if flags & 2 else b)
        return [(0.5 * product - 1.5 * feed["c"]).astype(dtype)]

    gemm = node("Gemm", "a b c", "y", alpha=0.5, beta=-1.5, transA=flags & 1, transB=flags >> 1)
    check([gemm], feeds, constants={"b": b}, expected=expected)


def test_gemm_of_a_vector(random):
    feeds = [{"a": normal(random, *shape)} for shape in ((3,), (2, 3))]
    check([node("Gemm", "a b", "y")], feeds, constants={"b": normal(random, 3, 4)})


def test_half_product_is_scaled_before_it_is_rounded():
    nodes = [
        node("Gemm", "a a", "y", alpha=2**-8),
        node("FusedMatMul", "a a", "z", domain=MICROSOFT, alpha=2**-8),
    ]
    check(
        nodes, [{"a": np.full((4, 4), 256, F16)}], "y z", expected=lambda _: [np.full((4, 4), 1024, F16)] * 2
    )


def test_fused_gemm(random):
    activations = {
        "Relu": {},
        "LeakyRelu": {"activation_alpha": 0.3},
        "HardSigmoid": {"activation_alpha": 0.1, "activation_beta": 0.4},
        "Selu": {"activation_alpha": 1.2, "activation_gamma": 0.8},
    }
    nodes = [
        node("FusedGemm", "a b c", name, domain=MICROSOFT, transB=1, activation=name, **more)
        for name, more in activations.items()
    ]
    constants = {"b": normal(random, 5, 8), "c": normal(random, 5)}
    check(nodes, [{"a": normal(random, m, 8)} for m in (3, 1)], " ".join(activations), constants)


@pytest.mark.parametrize("flags", [0, 3, 5, 10, 15])
def test_fused_matmul(random, flags):
    def operand(rows, columns, transposed, batch_transposed):
        x = normal(random, 2, 3, *((columns, rows) if transposed else (rows, columns)))
        return np.moveaxis(x, 2, 0).copy() if batch_transposed else x

    names = ["transA", "transB", "transBatchA", "transBatchB"]
    attributes = {name: flags >> bit & 1 for bit, name in enumerate(names)}
    feeds = [
        {"a": operand(m, 5, flags & 1, flags & 4), "b": operand(5, 6, flags & 2, flags & 8)} for m in (4, 7)
    ]
    check([node("FusedMatMul", "a b", "y", domain=MICROSOFT, alpha=0.25, **attributes)], feeds)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_distances(random, dtype):
    nodes = [
        node("CDist", "a b", name, domain=MICROSOFT, metric=name) for name in ("euclidean", "sqeuclidean")
    ]
    feeds = [
        {"a": normal(random, m, k, dtype=dtype), "b": normal(random, 4, k, dtype=dtype)}
        for m, k in ((3, 5), (1, 9))
    ]
    check(nodes, feeds, "euclidean sqeuclidean")


def check_einsum(equation, feeds):
    def expected(feed):
        dtype = feed["x0"].dtype
        return [np.einsum(equation, *[x.astype(F64) for x in feed.values()]).astype(dtype)]

    check([node("Einsum", " ".join(feeds[0]), "y", equation=equation)], feeds, expected=expected)


@pytest.mark.parametrize("seed", range(24))
def test_random_einsum(random, seed):
    terms = ["".join(random.choice(list("abcZ"), random.integers(0, 4))) for _ in range(1 + seed % 4)]
    letters = sorted(set("".join(terms)))
    result = "".join(random.permutation(letters)[: random.integers(len(letters) + 1)])
    if seed % 3 == 0:
        terms = [term[:1] + "..." + term[1:] for term in terms]
        result += "..."
    feeds = []
    for low in (2, 1, 0):
        sizes = {letter: [random.integers(low, 5)] for letter in letters}
        feed = {}
        for i, term in enumerate(terms):
            sizes["."] = np.where(random.random(2) < 0.3, 1, [2, 3])
            shape = [size for letter in term.replace("...", ".") for size in sizes[letter]]
            feed[f"x{i}"] = normal(random, *shape, scale=2, dtype=[F32, F64, I64, F16, F32][seed % 5])
        feeds.append(feed)
    check_einsum(", ".join(terms) + (" -> " + result if seed % 5 else ""), feeds)


def test_einsum_avoids_a_huge_intermediate(random):
    """In the written order, the first product would have 10^12 elements."""
    a, b = (normal(random, 10**6, scale=0.01) for _ in range(2))
    wanted = F32((a.astype(F64) @ a) * (b.astype(F64) @ b))
    check(
        [node("Einsum", "a b a b", "y", equation="i,j,i,j")],
        [{"a": a, "b": b}],
        expected=lambda _: [wanted],
        tolerance=1e-3,
    )


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,ij", "do not broadcast"),
        ("ii,jk", "share a letter"),
        ("i,jk", "its term has 1 letters"),
        ("ij", "one term for each"),
        ("ij,jk->iz", "in no input"),
        ("ij,jk->ii", "repeated"),
        ("i.j,jk", "malformed"),
        ("abcdefghijklmn,jk", "more than 12 axes"),
    ],
)
def test_bad_einsum(equation, message):
    feeds = [{"a": np.ones((2, 3), F32), "b": np.ones((3, 4), F32)}, {"a": F32(1), "b": F32(1)}]
    with pytest.raises(Exception, match=rf"\(Einsum\).*{message}"):
        session(model([node("Einsum", "a b", "y", equation=equation)], feeds)).run(None, feeds[0])


@pytest.mark.parametrize("dtype", [F16, F32, F64])
def test_determinant_and_inverse(random, dtype):
    def matrices(batch, n):
        """Far from singular, but with zeros where elimination without pivoting would divide."""
        return random.permutation(
            normal(random, batch, n, n, scale=0.2 if n < 30 else 0.05) * np.tri(n) + np.eye(n), 1
        ).astype(dtype)

    feeds = [
        {"x": matrices(*sizes)}
        for sizes in ((3, 2), (2, 9), (1, 1), (0, 3), (2, 0), (5, 8), (2, 64), (1, 65))
    ]
    nodes = [node("Det", "x", "y"), node("Inverse", "x", "z", domain=MICROSOFT)]
    functions = [np.linalg.det, np.linalg.inv]
    check(
        nodes, feeds, "y z", expected=lambda feed: [f(feed["x"].astype(F64)).astype(dtype) for f in functions]
    )


def test_singular_and_oblong_matrices():
    feeds = [{"x": np.array(x, F32)} for x in ([[0, 1], [0, 2]], [[1, 2, 3], [2, 4, 6], [0, 1, 5]])]
    ours = check([node("Det", "x", "y")], feeds, expected=lambda _: [F32(0)])
    with pytest.raises(Exception, match="square matrices"):
        ours.run(None, {"x": np.ones((2, 3), F32)})
