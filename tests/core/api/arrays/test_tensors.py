"""torch's tensors, in the calls on arrays, as payloads and inside objects."""

import collections
import pickle
import warnings

import numpy as np
import pytest

from trio_collective import Pickle, Reduce
from trio_collective._codecs import v1

from ....codecs.test_pickle import V1, Reduces
from ...transports import messages_sent
from .model import BFLOAT16, CALLS, MOVES, arguments_for, expected, in_tiny_blocks, make

torch = pytest.importorskip("torch")

DTYPES = ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "complex128"]


def as_tensor(array):
    if array.dtype == BFLOAT16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def raw(tensor):
    return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()


def assert_equal(tensor, wanted):
    assert type(tensor) is torch.Tensor
    assert (tensor.dtype, tensor.shape) == (wanted.dtype, wanted.shape)
    assert not tensor.requires_grad
    assert torch.equal(tensor, wanted)


@pytest.mark.parametrize("shape", [(), (0, 2), (5, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_comes_back_as_a_tensor_even_among_numpy_members(memory, dtype, shape):
    arguments = {call: arguments_for(call, 3, shape, dtype) for call in CALLS}
    op = Reduce.OR if np.dtype(dtype).kind == "b" else Reduce.SUM

    async def body(mesh):
        for call in CALLS:
            array = arguments[call][mesh.rank]
            wanted = expected(call, arguments[call], mesh.rank, op=op)
            if mesh.rank == 1:
                await make(mesh.world, call, array, op=op)
                continue
            values, out = as_tensor(array), None
            if mesh.rank == 2 and wanted is not None:
                values = torch.stack([values, values], -1)[..., 0]
                out = torch.zeros(*wanted.shape, 2, dtype=values.dtype)[..., 1]
            result = await make(mesh.world, call, values, op=op, out=out)
            if wanted is None:
                assert result is None
            else:
                assert_equal(result, as_tensor(wanted))
                assert out is None or result is out

    with in_tiny_blocks():
        memory.run(3, body)


def test_float8_moves_but_is_not_reduced(memory):
    table = torch.arange(4.0).reshape(2, 2).to(torch.float8_e4m3fn)

    async def body(mesh):
        with pytest.raises(TypeError, match="float8_e4m3fn: convert it"):
            await mesh.world.all_reduce(table, Reduce.SUM)
        return raw(await mesh.world.scatter_array(table))

    assert memory.run(2, body) == [raw(table[0]), raw(table[1])]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2, requires_grad=True) * 2,
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.ones(1).expand(3),
    ],
    ids=["parameter", "in a graph", "conjugated", "negated", "expanded"],
)
def test_some_tensors_are_read_and_refused_as_out(memory, tensor):
    async def body(mesh):
        with pytest.raises(ValueError, match=r"^out (requires|is a conjugated|is expanded)"):
            await mesh.world.all_reduce(tensor, Reduce.SUM, out=tensor)
        assert_equal(await mesh.world.all_reduce(tensor, Reduce.SUM), tensor.detach() * 2)

    memory.run(2, body)


def test_inference_mode_and_another_default_device_make_no_difference(memory):
    with torch.inference_mode():
        tensors = [torch.ones(2), torch.ones(2)]

    async def body(mesh):
        await mesh.world.all_reduce(tensors[mesh.rank], Reduce.SUM, out=tensors[mesh.rank])
        return (await mesh.world.all_gather_array(tensors[mesh.rank])).tolist()

    with torch.device("meta"):
        assert memory.run(2, body) == [[[2, 2], [2, 2]]] * 2


def test_tensors_can_still_be_resized_afterwards(memory):
    async def body(mesh):
        given, out = torch.ones(2), torch.ones(2)
        await mesh.world.all_reduce(given, Reduce.SUM, out=out)
        await mesh.world.all_gather(given)
        made = await mesh.world.broadcast_array(given), await mesh.world.broadcast_object(given)
        return [len(tensor.resize_(100)) for tensor in (given, out, *made)]

    assert memory.run(2, body) == [[100] * 4] * 2


def _freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def _freed_view():
    view = torch.ones(4)[1:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("create", "words"),
    [
        (lambda: torch.ones(2, device="meta"), "on meta; only CPU tensors"),
        (lambda: torch.ones(2).to_sparse(), "must be a dense one"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), "must be a dense one"),
        (lambda: torch.masked.masked_tensor(torch.ones(2), torch.ones(2) > 0), "no memory"),
        (_freed, "no memory"),
        (_freed_view, "no memory"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_tensor_whose_values_are_not_in_plain_memory_is_refused(memory, create, words):
    with warnings.catch_warnings(action="ignore"):  # that these kinds are prototypes
        tensor = create()

    async def body(mesh):
        for call in [*MOVES, "all_reduce", "all_gather", "all_gather_object"]:
            with pytest.raises(TypeError, match=words):
                await make(mesh.world, call, tensor)
        assert messages_sent(mesh) == 0

    memory.run(2, body)


def test_a_tensor_is_a_payload_and_a_list_of_ints(memory):
    tensor = torch.arange(100_000).reshape(2, -1).T

    async def body(mesh):
        assert await mesh.world.all_gather(tensor) == [raw(tensor)] * 2
        assert await mesh.world.broadcast(tensor.bfloat16()) == raw(tensor.bfloat16())
        assert await mesh.world.all_gather_i64(tensor[0]) == [[0, 50_000]] * 2

    memory.run(2, body)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 4)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_pickle_admits_tensors_and_dtypes(dtype, shape):
    tensor = as_tensor(arguments_for("broadcast_array", 1, shape, dtype)[0]).t()
    result = Pickle().decode(Pickle().encode({"boxes": tensor, "dtype": tensor.dtype}))
    assert_equal(result["boxes"], tensor)
    assert result["dtype"] is tensor.dtype


def test_pickle_sends_a_slice_without_the_rest_of_its_storage():
    assert len(Pickle().encode(torch.ones(100_000)[:2])) < 200


def test_pickle_admits_a_state_dict():
    state = torch.nn.Linear(2, 2).state_dict()
    result = Pickle().decode(Pickle().encode(state))
    assert type(result) is collections.OrderedDict
    assert_equal(result["weight"], state["weight"])


def test_pickles_advice_for_a_parameter_works():
    weight = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(TypeError, match=r"Parameter.*\.as_subclass\(torch\.Tensor\)"):
        Pickle().encode(weight)
    assert_equal(Pickle().decode(Pickle().encode(weight.as_subclass(torch.Tensor))), weight.data)


def test_golden_tensor():
    dtype = V1[2:] + b"\x8c\x0ctensor_dtype\x93\x8c\x08bfloat16\x85R"
    data = V1 + b"\x8c\x06tensor\x93" + dtype + b"K\x02\x85C\x04\x80\x3f\x00\x40\x87R."
    assert_equal(Pickle().decode(data), torch.tensor([1, 2], dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("builder", "arguments", "words"),
    [
        (v1.tensor_dtype, ("load",), "no dtype 'load'"),
        (v1.tensor, ("float32", (1,), bytes(4)), "no dtype"),
        (v1.tensor, (Reduces(v1.tensor_dtype, ("int8",)), (2**40,), b""), "but has 0"),
    ],
)
def test_a_malformed_tensor_is_refused(builder, arguments, words):
    with pytest.raises(pickle.UnpicklingError, match=words):
        Pickle().decode(pickle.dumps(Reduces(builder, arguments)))
