import platform

import pytest

from tinydiffusion.engines.coreml.attention import use_split_einsum
from tinydiffusion.engines.coreml.engine import COMPUTE_UNITS
from tinydiffusion.measure.fidelity import relative_error
from tinydiffusion.pipeline.parts import seeded_inputs

ct = pytest.importorskip("coremltools")


def test_every_stage_converts_and_keeps_its_fragile_parts_in_fp32(bench, overflowing, tmp_path):
    words = ("engine=coreml", f"weights={overflowing}")
    model, engine = bench.engine(*words, "provider=ane")
    engine.export(model, tmp_path)
    for name, stage in model.stages.items():
        spec = ct.utils.load_spec(str(tmp_path / f"{name}.mlpackage"))
        inputs = [(i.name, tuple(i.type.multiArrayType.shape)) for i in spec.description.input]
        assert inputs == [(port.name, port.shape) for port in stage.inputs]
        (output,) = spec.description.output
        assert (output.name, tuple(output.type.multiArrayType.shape)) == (
            stage.output.name,
            stage.output.shape,
        )

    program = ct.utils.load_spec(str(tmp_path / "unet.mlpackage")).mlProgram.functions["main"]
    types = {}
    for op in program.block_specializations[program.opset].operations:
        kind = ct.proto.MIL_pb2.DataType.Name(op.outputs[0].type.tensorType.dataType)
        types.setdefault(op.type, set()).add(kind)
    assert types["conv"] == {"FLOAT16"}
    assert types["sin"] == types["einsum"] == types["softmax"] == {"FLOAT32"}
    assert "scaled_dot_product_attention" not in types
    assert engine.runtime["fp32_parts"] == ["unet.attention"]

    model, engine = bench.engine(*words, "provider=gpu_ane")
    (tmp_path / "again").mkdir()
    engine.export(model, tmp_path / "again")
    assert model.cache.built == []
    model, engine = bench.engine(*words, "provider=gpu")
    spec = ct.utils.load_spec(str(engine._package(model.stages["unet"])))
    program = spec.mlProgram.functions["main"]
    operations = program.block_specializations[program.opset].operations
    (kind,) = {
        op.outputs[0].type.tensorType.dataType
        for op in operations
        if op.type in ("scaled_dot_product_attention", "einsum")
    }
    assert kind == ct.proto.MIL_pb2.FLOAT32 and model.cache.built == ["engines/coreml_unet"]


def test_split_einsum_attention_computes_the_same(bench):
    stage = bench.model().stages["unet"]
    module, inputs = stage.load(), seeded_inputs(stage, 0)
    expected = module(*inputs)
    assert use_split_einsum(module) == len(module.network.attn_processors)
    assert relative_error(module(*inputs), expected) < 1e-5


def test_each_provider_is_a_real_compute_unit():
    assert {ct.ComputeUnit[name] for name in COMPUTE_UNITS.values()} == set(ct.ComputeUnit)


@pytest.mark.skipif(bool(platform.mac_ver()[0]), reason="needs a machine that is not a Mac")
def test_prediction_needs_a_mac(bench):
    result = bench.run("engine=coreml")
    assert result.status == "unsupported" and "macOS" in result.error
