"""`mx.load` and `mx.save`, against files that the `safetensors` and `gguf` packages write."""

import json
import os
import pathlib
import tracemalloc

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal
from quantized_oracle import normal

from jblas import mx
from jblas.primitives.mx.formats import FORMATS

FIXTURE = pathlib.Path(__file__).with_name("version_1.safetensors")
TYPES = gguf.GGMLQuantizationType
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same(got, wanted):
    assert (got.format, got.shape, got.axis) == (wanted.format, wanted.shape, wanted.axis)
    for name in ("codes", "scales", "tensor_scale"):
        assert_array_equal(getattr(got, name), getattr(wanted, name), strict=True)


def refusal(path, tensor, reason, **options):
    with pytest.raises(ValueError, match=reason) as caught:
        mx.load(path, **options)
    assert path.name in str(caught.value) and (tensor is None or repr(tensor) in str(caught.value))


def edit_header(path, edit):
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    edit(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:])


def fixture_contents():
    """The codes, scales, axis and tensor scale of each format in the version 1 file."""
    formats = {"mxfp8_e4m3": 8, "mxfp8_e5m2": 8, "mxfp6_e2m3": 6, "mxfp6_e3m2": 6}
    formats |= {"mxfp4": 4, "mxint8": 8, "nvfp4": 4}
    for i, (format, bits) in enumerate(formats.items()):
        codes = (np.arange(80).reshape(2, 40) * 7 % 2**bits).astype(np.uint8)
        blocks = 3 if format == "nvfp4" else 2
        scales = (120 + np.arange(2 * blocks).reshape(2, blocks)).astype(np.uint8)
        parts = (codes.T, scales.T, 0) if i % 2 else (codes, scales, 1)
        yield format, bits, *parts, np.float32(0.375) if format == "nvfp4" else None


def test_a_version_1_file_loads():
    tensors = mx.load(FIXTURE)
    assert_array_equal(tensors.pop("bias"), np.array([1.5, -2], jnp.bfloat16), strict=True)
    for format, _, codes, scales, axis, tensor_scale in fixture_contents():
        w = tensors.pop(format)
        assert (w.format, w.axis, w.tensor_scale) == (format, axis, tensor_scale)
        assert_array_equal(w.codes, codes)
        assert_array_equal(w.scales, scales)
    assert not tensors


def test_a_saved_file_follows_the_specification(path):
    mx.save(path, mx.load(FIXTURE))
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["jblas.format_version"] == "1"
        described = json.loads(file.metadata()["jblas.mx"])
        for format, bits, codes, scales, axis, _ in fixture_contents():
            assert described[format] == {"format": format, "shape": [*codes.shape], "axis": axis}
            assert_array_equal(file.get_tensor(f"{format}.scales"), np.moveaxis(scales, axis, 1))
            blocks = file.get_tensor(f"{format}.blocks")
            assert blocks.shape[:2] == (2, scales.shape[axis])
            for line, stored in zip(np.moveaxis(codes, axis, 1), blocks, strict=True):
                stream = sum(int(code) << bits * i for i, code in enumerate(line))
                assert int.from_bytes(stored.tobytes(), "little") == stream
        assert_array_equal(file.get_tensor("nvfp4.tensor_scale"), np.float32(0.375), strict=True)


@pytest.mark.thorough
@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_of_special_blocks(path, format):
    (x,) = normal((2, 70, 3))
    x[0, :32], x[1, 40, 0] = 0, np.nan
    w = mx.quantize(x, format, 1)
    mx.save(path, {"w": w})
    assert_same(mx.load(path)["w"], w)


def test_round_trip_of_views_stacks_and_empty_arrays(path):
    (x,) = normal((2, 3, 20))
    tensors = {
        "view": mx.quantize(x[0], "mxfp4").T,
        "stack": jax.vmap(lambda x: mx.quantize(x, "nvfp4"))(x),
        "empty": mx.quantize(x[:, :0], "mxfp6_e2m3"),
    }
    mx.save(path, tensors)
    for name, got in mx.load(path).items():
        assert_same(got, tensors.pop(name))
    assert not tensors


def test_dense_tensors_keep_every_bit(path):
    x = np.arange(1, 7).reshape(2, 3) / 3
    dtypes = ["float64", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "complex64", "bool"]
    tensors = {name: x.astype(jnp.dtype(name)) for name in dtypes}
    tensors |= {"step": np.int64(2**40), "strided": x.T[::2], "empty": np.zeros((0, 3), "f")}
    # In our own files, these names mean nothing.
    tensors |= {"w.blocks": np.ones((1, 16), np.uint8), "w.scales": jnp.ones(1, np.uint8)}
    mx.save(path, tensors | {"swapped": x.astype(">f4")})
    loaded = mx.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    for name, wanted in (tensors | {"swapped": x.astype("f")}).items():
        assert isinstance(loaded[name], jax.Array) == (name not in ("float64", "step", "strided"))
        assert_array_equal(loaded[name], wanted, strict=True)


def gpt_oss_pair(seed=0, shape=(2, 4, 3)):
    """The blocks and scales of an expert weight, and its values."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (*shape, 16), np.uint8)
    scales = rng.integers(118, 130, shape, np.uint8)
    values = (
        E2M1[np.stack([blocks & 15, blocks >> 4], -1)] * 2.0 ** (scales - 127.0)[..., None, None]
    )
    return blocks, scales, values.reshape(*shape[:-1], -1)


@pytest.mark.parametrize("joint", [".", "_"])
def test_gpt_oss(path, joint):
    blocks, scales, values = gpt_oss_pair()
    dense = {"w_bias": np.ones((2, 4), jnp.bfloat16), "num_blocks": np.ones(3, np.int32)}
    safetensors.numpy.save_file(
        {f"w{joint}blocks": blocks, f"w{joint}scales": scales, **dense}, path
    )
    tensors = mx.load(str(path))
    w = tensors.pop("w")
    assert (w.format, w.axis) == ("mxfp4", 2)
    assert_array_equal(mx.dequantize(w), values)
    assert {n: x.dtype for n, x in tensors.items()} == {n: x.dtype for n, x in dense.items()}


def test_a_pair_split_between_shards(tmp_path):
    blocks, scales, values = gpt_oss_pair()
    shards = {"a.safetensors": {"w_blocks": blocks}, "b.safetensors": {"w_scales": scales}}
    for name, tensors in shards.items():
        safetensors.numpy.save_file(tensors, tmp_path / name)
    assert_array_equal(mx.dequantize(mx.load(tmp_path)["w"]), values)
    refusal(tmp_path / "a.safetensors", "w", "no 'w_scales'")

    safetensors.numpy.save_file(shards["a.safetensors"], tmp_path / "copy.safetensors")
    refusal(tmp_path, "w_blocks", "has that name too")
    index = tmp_path / "model.safetensors.index.json"
    homes = {"w_blocks": "a.safetensors", "w_scales": "b.safetensors"}
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    for source in (index, tmp_path):
        assert_array_equal(mx.dequantize(mx.load(source)["w"]), values)
    index.write_text(json.dumps({"weight_map": homes | {"x": "a.safetensors"}}))
    refusal(index, "x", "is not there")
    index.write_text(json.dumps({"weight_map": homes | {"x": "c.safetensors"}}))
    refusal(index, "x", "c.safetensors, is missing")
    index.write_text("[]")
    refusal(index, None, "no weight_map")


def test_choosing_by_name(path):
    mx.save(path, dict.fromkeys(["layer.0.w", "layer.1.w", "head[0]"], np.ones(2)))
    assert list(mx.load(path, "layer.*")) == ["layer.0.w", "layer.1.w"]
    assert list(mx.load(path, ["head[0]", "*.1.*"])) == ["head[0]", "layer.1.w"]
    assert list(mx.load(path, lambda name: "0" not in name)) == ["layer.1.w"]
    refusal(path, "lyer.*", "matches none", names="lyer.*")


def write_gguf(path, tensors, **options):
    """`tensors` maps names to arrays, or to pairs of bytes and a type."""
    writer = gguf.GGUFWriter(path, "gpt-oss", **options)
    writer.add_token_types([1] * 20)
    writer.add_token_list([str(i) for i in range(20)])
    for name, x in tensors.items():
        data, kind = x if isinstance(x, tuple) else (x, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized_for_gguf(*kinds):
    (x,) = normal((2, 4, 96))
    return {kind.name: (gguf.quantize(x, kind), kind) for kind in kinds}


@pytest.mark.parametrize("per_file", [0, 2])
def test_gguf(tmp_path, per_file):
    stored = quantized_for_gguf(TYPES.MXFP4, TYPES.Q8_0, TYPES.BF16)
    dense = {"norm": np.arange(5, dtype=np.float16), "ids": np.arange(6, dtype="i").reshape(2, 3)}
    write_gguf(tmp_path / "model.gguf", stored | dense, split_max_tensors=per_file)
    files = sorted(tmp_path.iterdir())
    assert mx.load(tmp_path).keys() == {*stored, *dense}
    tensors = mx.load(files[-1])
    assert tensors["MXFP4"].format == "mxfp4" and tensors["BF16"].dtype == jnp.bfloat16
    tensors["MXFP4"] = mx.dequantize(tensors["MXFP4"])
    for name, (data, kind) in stored.items():
        assert_array_equal(tensors[name].astype("f"), gguf.dequantize(data, kind), strict=True)
    for name, x in dense.items():
        assert_array_equal(tensors[name], x, strict=True)
    if per_file:
        files[1].unlink()
        refusal(files[0], None, f"{files[1].name} is missing")


def test_gguf_types_that_cannot_be_read(tmp_path):
    path, x = tmp_path / "model.gguf", np.ones(32, "f")
    write_gguf(path, {"odd": (np.zeros((1, 292), np.uint8), TYPES.Q8_K), "future": x, "fine": x})
    raw = bytearray(path.read_bytes())
    # After the name come the number of axes and the one size.
    raw[raw.index(b"future") + len("future") + 4 + 8] = 200
    path.write_bytes(raw)
    refusal(path, "odd", "Q8_K, cannot be read", names="odd")
    refusal(path, "future", "number 200, cannot be read", names="future")
    assert_array_equal(mx.load(path, "fine")["fine"], x)


def test_gguf_metadata_is_stepped_over(tmp_path):
    writer, x = gguf.GGUFWriter(tmp_path / "model.gguf", "gpt-oss"), np.arange(3.0, dtype="f")
    writer.add_custom_alignment(256)
    writer.add_token_list(["a", "bc", "\N{SNOWMAN}"])
    writer.add_token_scores([0.5, 1.5])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_bool("flag", True)
    for name in "ab":
        writer.add_tensor(name, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_array_equal([*mx.load(tmp_path).values()], [x, x])


def test_no_damage_to_a_gguf_header_escapes_as_another_error(tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(path, {"x": np.ones(8, "f"), **quantized_for_gguf(TYPES.Q8_0)})
    raw = path.read_bytes()
    refused = 0
    for place in range(4, gguf.GGUFReader(path).data_offset):
        path.write_bytes(raw[:place] + b"\xff" + raw[place + 1 :])
        try:
            mx.load(path)
        except ValueError as error:
            refused += 1
            assert str(path) in str(error)
    assert refused > 100


def test_big_endian_gguf_is_refused(tmp_path):
    write_gguf(tmp_path / "model.gguf", {"x": np.ones(8, "f")}, endianess=gguf.GGUFEndian.BIG)
    refusal(tmp_path / "model.gguf", None, "big-endian")


def test_every_truncation_is_refused(tmp_path, path):
    blocks, scales, _ = gpt_oss_pair()
    safetensors.numpy.save_file({"w.blocks": blocks, "w.scales": scales}, path)
    other = tmp_path / "model.gguf"
    write_gguf(other, {"x": np.ones(8, "f"), **quantized_for_gguf(TYPES.Q8_0, TYPES.MXFP4)})
    # GGUF pads its last tensor, here by 8 bytes.
    for file, padding, last in ((path, 0, "w.scales"), (other, 8, "MXFP4")):
        size = file.stat().st_size - padding
        os.truncate(file, size - 1)
        refusal(file, last, "truncated")
        for length in range(size - 2, -1, -7):
            os.truncate(file, length)
            refusal(file, None, "truncated|damaged")


def describe(**changes):
    def edit(header):
        described = json.loads(header["__metadata__"]["jblas.mx"])
        described["mxfp4"].update(changes)
        header["__metadata__"]["jblas.mx"] = json.dumps(described)

    return edit


@pytest.mark.parametrize(
    ("edit", "tensor", "reason"),
    [
        (lambda h: h["__metadata__"].update({"jblas.format_version": "2"}), None, "version 2"),
        (lambda h: h["__metadata__"].update({"jblas.mx": "{"}), None, "Expecting"),
        (lambda h: h.update(x=h.pop("nvfp4.tensor_scale")), "nvfp4", "lacks 'nvfp4.tensor_scale'"),
        (lambda h: h.update(mxfp4=h.pop("bias")), "mxfp4", "has that name too"),
        (lambda h: h["nvfp4.tensor_scale"].update(dtype="I32"), "nvfp4", "must be float32"),
        (lambda h: h["mxfp4.scales"].update(shape=[4]), "mxfp4", "scales must be uint8 of shape"),
        (lambda h: h["bias"].update(shape=[3]), "bias", "do not fit"),
        (lambda h: h["bias"].update(dtype="F17"), "bias", "F17, cannot be read"),
        (lambda h: h["bias"].update(dtype="F4", shape=[8]), "bias", "F4, cannot be read"),
        (lambda h: h.update(bias=3), None, "damaged"),
        (describe(format="mxfp3"), "mxfp4", "'mxfp3', is not known"),
        (describe(format="mxint8"), "mxfp4", "blocks must be uint8 of shape"),
        (describe(shape=[2, 10**12]), "mxfp4", "blocks must be uint8 of shape"),
        (describe(axis=2), "mxfp4", "not valid"),
    ],
)
def test_inconsistent_files(path, edit, tensor, reason):
    path.write_bytes(FIXTURE.read_bytes())
    edit_header(path, edit)
    refusal(path, tensor, reason)


def test_an_inconsistent_pair(path):
    blocks, scales, _ = gpt_oss_pair()
    safetensors.numpy.save_file({"w.blocks": blocks, "w.scales": scales[:1]}, path)
    refusal(path, "w", r"scales must be uint8 of shape \(2, 4, 3\)")


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_placing_on_a_mesh(path, kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2)
    x, bias = normal((4, 64), (4,))
    stack = jax.vmap(lambda x: mx.quantize(x, "nvfp4"))(x)
    tensors = {
        "w": mx.quantize(x.T, "mxfp4", 0),
        "stack": stack,
        "ragged": mx.quantize(x[:, :40], "mxfp4"),
    }
    mx.save(path, tensors | {"bias": bias})
    specs = {"w": P("x", "y"), "stack": P("x", "y"), "ragged": P("y"), "bias": P("y")}
    with jax.set_mesh(mesh):
        loaded = mx.load(path, device=lambda name, shape: specs[name])
        # What is on a mesh can be saved again.
        mx.save(path, loaded)
    for name, got in loaded.items():
        wanted = NamedSharding(mesh, specs[name])
        assert all(x.sharding.is_equivalent_to(wanted, x.ndim) for x in jax.tree.leaves(got)[:2])
    for found in (jax.device_get(loaded), mx.load(path)):
        assert_array_equal(found["bias"], bias)
        for name, w in tensors.items():
            assert_same(found[name], w)
    split = NamedSharding(mesh, P(None, "x"))
    refusal(path, "ragged", "splits its blocks", names="ragged", device=split)
    refusal(path, "bias", "more axes", names="bias", device=split)


def test_placing_on_a_device():
    device = jax.devices()[2]
    for leaf in jax.tree.leaves(mx.load(FIXTURE, ["bias", "mxfp4"], device=device)):
        assert leaf.devices() == {device} and leaf.committed
    with pytest.raises(TypeError, match="device must be"):
        mx.load(FIXTURE, device="cpu")


def test_one_tensor_is_staged_at_a_time(path):
    blocks, scales, values = gpt_oss_pair(shape=(3, 350, 32))
    parts = {"blocks": blocks, "scales": scales}
    safetensors.numpy.save_file({f"{i}.{n}": x for i in range(16) for n, x in parts.items()}, path)
    assert_array_equal(mx.dequantize(mx.load(path, "0")["0"]), values)
    tracemalloc.start()
    try:
        assert len(mx.load(path)) == 16
        assert tracemalloc.get_traced_memory()[1] < 4 * blocks.nbytes
    finally:
        tracemalloc.stop()


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    mx.save(path, {"old": np.ones(2)})

    def fill_the_disk(tensors, file, metadata):
        pathlib.Path(file).write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        mx.save(path, {"new": np.ones(2)})
    assert list(mx.load(path)) == ["old"] and list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path, tmp_path):
    ordinary, link = tmp_path / "ordinary", tmp_path / "latest"
    ordinary.touch()
    mx.save(path, {})
    assert path.stat().st_mode == ordinary.stat().st_mode and mx.load(path) == {}
    path.chmod(0o640)
    link.symlink_to(path)
    mx.save(link, {"new": 1})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and "new" in mx.load(path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lambda: [np.ones(2)], "must map names"),
        (lambda: {1: np.ones(2)}, "1 cannot be the name"),
        (lambda: {"layer": {"w": np.ones(2)}}, "'layer' must be an array"),
        (lambda: {"z": np.ones(2, complex)}, "'z' has dtype complex128"),
        (lambda: {"key": jax.random.key(0)}, "'key' has dtype key"),
        (lambda: {"w": mx.load(FIXTURE)["mxfp4"], "w.scales": np.ones(2)}, "needs the name"),
    ],
)
def test_what_cannot_be_saved(path, tensors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mx.save(path, tensors())
    assert not list(path.parent.iterdir())


def test_saving_names_a_missing_folder_and_a_traced_tensor(path):
    with pytest.raises(FileNotFoundError, match=r"the folder of .*absent/w does not exist"):
        mx.save(path.parent / "absent" / "w", {})
    with pytest.raises(TypeError, match="'w' is traced"):
        jax.eval_shape(lambda w: mx.save(path, {"w": w}), mx.load(FIXTURE)["mxfp4"])
