import pytest

openvino = pytest.importorskip("openvino")


def test_the_real_precision_is_read_back(bench):
    runtime = bench.ok("engine=openvino").runtime
    assert runtime["inference_precision"] == dict.fromkeys(("clip", "unet", "vae"), "f32")


def test_a_precision_that_the_cpu_lacks_is_not_replaced(bench):
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("needs a CPU without bf16")
    assert "has no bf16" in bench.run("engine=openvino", "precision=bf16").error


def test_a_missing_device_is_unsupported(bench):
    if "NPU" in openvino.Core().available_devices:
        pytest.skip("needs a machine without an NPU")
    assert "finds no NPU" in bench.run("engine=openvino", "provider=npu").error


def test_the_export_has_static_shapes(bench, tmp_path):
    model, engine = bench.engine("engine=openvino", "height=72")
    engine.export(model, tmp_path)
    assert list(openvino.Core().read_model(tmp_path / "vae.xml").output().shape) == [1, 3, 72, 72]
