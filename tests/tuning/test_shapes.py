import gzip

import pytest

from tmabench.kernels import InputError, make_case, workload_named
from tmabench.tuning.shapes import read_shapes

CLEAN = [{"m": 1, "n": 6144, "k": 4096}, {"m": 16, "n": 4096, "k": 14336}]


@pytest.fixture
def read(tmp_path):
    def read(text, workload="gemm", **given):
        (tmp_path / "shapes.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_shapes(tmp_path / "shapes.csv", workload_named(workload), given)

    return read


def gemms(*problems):
    return tuple(make_case("gemm", problem) for problem in problems)


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k\n1,6144,4096\n16,4096,14336\n",
        "K,M,N\n4096,1,6144\n14336,16,4096",
        " M , N , K \r\n 1 , 6144 , 4096 \r\n\r\n,,\r\n16, 4096, 14336\r\n",
        "\ufeffm;n;k\n1;6144;4096\n16;4096;14336\n",
        "m\tn\tk\n1\t6144\t4096\n16\t4096\t14336\n",
        "Llama shapes, by layer\n\nm,n,k\n1,6144,4096\n# decode\n16,4096,14336\n",
        "m,n,k\n1,6144,4096\nm,n,k\n1,6144,4096\n16,4096,14336\n",
        ",m,n,k,\n0,1,6144,4096,\n1,16,4096,14336,\n",
        'm,n,k\n1.0,"6,144",4096.00\n"16",4 096,"14,336"\n',
        "```csv\nm,n,k\n1e+00,6.144E+03,4.096000e+03\n1.6e1,4096,14336\n```\n",
        "m,n,k,dtype,Bias,B\n1,6144,4096,torch.bfloat16,,1\n16,4096,14336,BF16,FALSE,1\n",
        "m,n,k,outdtype,scaleAB,alpha,note\n1,6144,4096,torch.bfloat16,False,1.0,a\n16,4096,14336,bf16,0,1,b\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(read, text):
    assert read(text).cases == gemms(*CLEAN)


def test_a_compressed_list_is_read(tmp_path):
    (tmp_path / "shapes.csv.gz").write_bytes(gzip.compress(b"m,n,k\n1,6144,4096\n"))
    assert read_shapes(tmp_path / "shapes.csv.gz", workload_named("gemm"), {}).cases == gemms(CLEAN[0])


def test_numbers_under_b_are_a_batch_and_words_are_a_storage_order(read):
    assert read("B,M,N,K\n16,8,8,8\n").cases == gemms({"batch": 16, "m": 8, "n": 8, "k": 8})
    assert read("B,M,N,K\nkn,8,8,8\n").cases == gemms({"b": "kn", "m": 8, "n": 8, "k": 8})


def test_a_bias_is_a_boolean_or_its_length(read):
    found = read("m,n,k,bias\n1,64,8,64\n2,64,8,True\n3,64,8,\n4,64,8,0\n5,64,8,None\n")
    assert [case.problem.bias for case in found.cases] == [True, True, False, False, False]


@pytest.mark.parametrize(("a_t", "b_t"), [(False, False), (True, False), (False, True), (True, True)])
def test_a_column_major_problem_is_ours_on_the_very_same_memory(read, a_t, b_t):
    m, n, k = 8, 16, 24
    (case,) = read(f"m,n,k,a_t,b_t\n{m},{n},{k},{a_t},{b_t}\n").cases
    # BLAS steps through op(A)[i, l] and op(B)[l, j] by these strides, and our product is the transpose of its own.
    blas_a, blas_b = (k, 1) if a_t else (1, m), (n, 1) if b_t else (1, k)
    ours_a, ours_b, out = case.tensors
    assert (ours_a.shape, ours_a.strides) == ((n, k), blas_b[::-1])
    assert (ours_b.shape, ours_b.strides) == ((k, m), blas_a[::-1])
    assert (out.shape, out.strides) == ((n, m), (m, 1))


def test_keys_given_beside_a_list_fill_what_it_lacks_and_never_replace_a_cell(read):
    found = read("n,k,dtype\n8,8,fp16\n16,16,\n", M=3, dtype="fp8")
    assert found.cases == gemms({"m": 3, "n": 8, "k": 8, "dtype": "fp16"}, {"m": 3, "n": 16, "k": 16, "dtype": "fp8"})
    assert (found.filled["m"], found.overruled) == (3, ("dtype",))


def test_rows_that_tma_cannot_address_are_read_and_counted(read):
    found = read("m,n,k\n8,8,100\n8,8,100\n8,8,8\n")
    assert (len(found.cases), found.rows, found.unaddressable_rows) == (2, 3, 2)


def test_any_workload_can_have_a_list(read):
    assert read("Shape\n8x512\n", "copy").cases == (make_case("copy", {"shape": "8x512"}),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("m,n,k\n", "a header and no rows"),
        ("1,2,3\n", "no header line with columns such as m, n, k"),
        ("m,n\n8,8\n", "no column k"),
        ("m,M,n,k\n8,8,8,8\n", "m and M have the same name"),
        ("m,n,k,b,batch\n8,8,8,2,2\n", "b and batch give the same thing"),
        ("m,n,k\n8,8,8\n8,8\n", "line 3: gemm needs k"),
        ("m,n,k\n8,8,8,8\n", "line 2 has 4 cells"),
        ("m,n,k\n8,4.0965e3,8\n", "line 2: n=4.0965e3"),
        ("m,n,k\n8,8,8\n#DIV/0!,8,8\n", "(?i)line 3: m=#DIV/0!"),
        ("m,n,k\n8,8,8\n#N/A,8,8\n", "(?i)line 3: m=#N/A"),
        ("m,n,k\n8,4.096,8\n", "line 2: n=4.096"),
        ("m,n,k\n8,4.10E+03,8\n", r"line 2: n=4.10e\+03"),
        ('m,n,k\n8,"8,8\n8,8,8\n', "line 2 opens a quotation mark"),
        ("m,n,k,bias\n8,16,8,8\n", "bias=8: a bias has a value for each of the n=16"),
        ("m,n,k,dtype\n8,8,8,fp16\n8,8,8,\n", "line 3: its dtype is empty"),
        ("m,n,k,a_t\n8,8,8,true\n", "both a_t and b_t"),
        ("m,n,k,outdtype\n8,8,8,torch.float32\n", "outdtype=torch.float32"),
        ("m,n,k,bpreshuffle\n8,8,8,False\n8,8,8,True\n", "line 3: bpreshuffle=True changes the problem"),
        ("m,n,k,transA\n8,8,8,T\n", "transA=T changes the problem"),
        ("m,n,k,beta\n8,8,8,1\n", "beta=1 changes the problem"),
        ("m,n,k\n8,8,8\n".encode("utf-16"), "save it as UTF-8"),
        pytest.param("m,n,k\n" + "".join(f"{m},8,8\n" for m in range(1, 10_002)), "limit of 10,000", id="cases"),
        pytest.param("m,n,k\n" + "8,8,8\n" * (1 << 20), "limit of 4 MiB", id="bytes"),
    ],
)
def test_a_list_that_cannot_be_trusted_is_refused_with_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
