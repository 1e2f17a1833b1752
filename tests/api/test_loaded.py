"""`load`'s pipeline, held against diffusers called with the same arguments."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
import unlisted

import tinydiffusion
from tinydiffusion.engines.eager import Eager
from tinydiffusion.models.architectures import TINY
from tinydiffusion.pipeline.images import starting_picture

from helpers import OPTIONAL

PROMPTS = ["a red circle on a blue background", "a green square"]
USUAL = {"num_inference_steps": 3, "guidance_scale": 3.0, "height": 32, "width": 32}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def load(shared_cache):
    usual = {"engine": "torch", "provider": "cpu", "height": 32, "cache_dir": shared_cache}
    return lambda **keys: tinydiffusion.load(**usual | keys)


def stock(folder, cls=diffusers.DiffusionPipeline):
    pipe = cls.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def draw(pipe, prompt=PROMPTS[0], **arguments):
    arguments = USUAL | {"generator": seeded(0)[0]} | arguments
    return pipe(prompt, **arguments, output_type="np", return_dict=False)[0]


def same(first, second):
    return first.shape == second.shape and np.abs(first - second).max() < 1 / 255


def halve(pipe, step, timestep, tensors):
    return {"latents": tensors["latents"] / 2}


def interrupt(pipe, step, timestep, tensors):
    pipe._interrupt = step == 1
    return tensors


@pytest.mark.parametrize("engine", ["fused", "diffusers", slow("torch"), slow("ort")])
def test_each_argument_means_what_it_does_in_diffusers(load, engine):
    plain = stock(TINY)
    with torch.no_grad():
        embeds, negative = plain.encode_prompt(PROMPTS, "cpu", 1, True, ["blue", "red"])
    noise = torch.randn(1, 4, 4, 4, generator=seeded(5)[0])

    def calls(pipe):
        heard = []

        def listen(pipe, step, timestep, tensors):
            heard.append((step, float(timestep), pipe.num_timesteps, tensors["latents"].shape))
            return tensors

        images = [
            draw(pipe, callback_on_step_end=listen),
            draw(pipe, callback_on_step_end=halve),
            draw(pipe, callback_on_step_end=interrupt),
            draw(pipe, latents=noise),
            draw(pipe, negative_prompt_embeds=negative[:1]),
            draw(pipe, None, prompt_embeds=embeds),
            draw(pipe, None, prompt_embeds=embeds, negative_prompt_embeds=negative),
            draw(pipe, PROMPTS, generator=seeded(1, 2), negative_prompt=["", "green"]),
            draw(pipe, PROMPTS, num_images_per_prompt=2, guidance_scale=1.0),
        ]
        swapped = diffusers.EulerAncestralDiscreteScheduler
        pipe.scheduler = swapped.from_config(pipe.scheduler.config)
        return heard, [*images, draw(pipe, PROMPTS, generator=seeded(1, 2))]

    (heard, images), (expected_heard, expected) = calls(load(engine=engine)), calls(plain)
    assert heard == expected_heard
    for number, (ours, theirs) in enumerate(zip(images, expected, strict=True)):
        assert same(ours, theirs), number
        assert not any(same(theirs, earlier) for earlier in expected[:number]), number


@pytest.mark.parametrize("name", ["sdxl", "flux_dev", slow("sd3")])
@pytest.mark.parametrize("engine", ["torch", slow("diffusers")])
def test_other_families_take_batches_embeds_and_latents(load, shelf, name, engine):
    plain, pipe = stock(shelf[name]), load(weights=shelf[name], engine=engine)
    with torch.no_grad():
        more = {"sdxl": (), "sd3": (None, None), "flux_dev": ()}[name]
        encoded = plain.encode_prompt(PROMPTS, *more)
    embeds = {"prompt_embeds": encoded[0]}
    embeds["pooled_prompt_embeds"] = encoded[1 if name == "flux_dev" else 2]
    shapes = []
    draw(plain, PROMPTS, callback_on_step_end=lambda *a: shapes.append(a[3]["latents"].shape) or {})
    latents = torch.randn(shapes[0], generator=seeded(1)[0])
    for prompt, arguments in (
        (PROMPTS, lambda: {"generator": seeded(1, 2), "callback_on_step_end": halve}),
        (None, lambda: embeds | {"latents": latents}),
    ):
        assert same(draw(pipe, prompt, **arguments()), draw(plain, prompt, **arguments()))
    assert len(pipe(PROMPTS, **USUAL, return_dict=False)) == 1


def test_image_to_image_takes_a_generator_for_each_image(load):
    image = starting_picture(None, (32, 32))
    image.save("start.png")
    plain = stock(TINY, diffusers.StableDiffusionImg2ImgPipeline)
    images = [
        draw(pipe, PROMPTS, image=image, strength=0.7, generator=seeded(1, 2))
        for pipe in (load(init_image="start.png"), plain)
    ]
    assert same(*images)


@pytest.mark.parametrize("engine", ["torch", slow("diffusers")])
@pytest.mark.parametrize("add_on", ["refiner", slow("controlnet"), slow("lossy"), slow("checker")])
def test_a_batch_with_an_add_on_has_the_images_of_single_calls(load, shelf, add_on, engine):
    keys = {
        "refiner": lambda: {"weights": shelf["sdxl"], "refiner": shelf["sdxl_refiner"]},
        "controlnet": lambda: {"controlnet": shelf["controlnet"]},
        "lossy": lambda: {"deep_cache": 2, "guidance_until": 0.5, "engine": "fused"},
        "checker": lambda: {"weights": shelf["lenient"], "safety_checker": True},
    }[add_on]()
    pipe, call = load(**{"engine": engine} | keys), {"num_inference_steps": 4}
    single = [draw(pipe, text, generator=seeded(n), **call) for n, text in enumerate(PROMPTS)]
    batch = draw(pipe, PROMPTS, generator=seeded(0, 1), **call)
    assert np.abs(batch - np.concatenate(single)).max() < 1.5 / 255


def test_an_accelerated_scheduler_can_be_swapped(load):
    plain, pipe = stock(TINY), load(scheduler="ddim", **{"scheduler.accelerated": True})
    before = draw(pipe, PROMPTS, generator=seeded(1, 2))
    config = plain.scheduler.config
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(config)
    plain.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(config)
    after, expected = (draw(one, PROMPTS, generator=seeded(1, 2)) for one in (pipe, plain))
    assert same(after, expected) and not same(before, expected)


def test_a_list_is_one_batch_and_recent_shapes_stay_loaded(load, monkeypatch):
    batches, original = [], Eager.load

    def counting(engine, stages):
        batches.append(stages["unet"].inputs[0].shape[0])
        return original(engine, stages)

    monkeypatch.setattr(Eager, "load", counting)
    pipe = load(max_shapes=2)
    for count in (3, 1, 3, 2, 3, 1):
        assert len(draw(pipe, PROMPTS[:1] * count)) == count
    assert batches == [2, 6, 4, 2]


def test_a_cut_prompt_warns(load, shelf):
    long = "red " * 100
    for pipe in (load(), load(weights=unlisted.saved(shelf, "lcm"))):
        with pytest.warns(UserWarning, match="102 tokens was cut to"):
            draw(pipe, ["a", long])
    pipe = load(lpw=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        both = draw(pipe, ["a", long], generator=seeded(1, 2))
    assert same(both[1:], draw(pipe, long, generator=seeded(2)))


def test_a_pipeline_with_its_own_loop_loads_as_diffusers_own(load, shelf):
    folder = unlisted.saved(shelf, "lcm")
    pipe = load(weights=folder, engine="fused", steps=3, guidance=3)
    assert isinstance(pipe, diffusers.LatentConsistencyModelPipeline)
    images = pipe(PROMPTS[0], generator=seeded(0)[0], output_type="np").images
    assert same(images, draw(stock(folder)))


def test_the_callers_modes_and_random_numbers_are_left_alone(load):
    pipe, images = load(engine="fused"), []
    for _ in range(2):  # the first builds
        torch.manual_seed(3)
        with torch.inference_mode(), torch.autocast("cpu"):
            images.append(draw(pipe, generator=None, height=48))
    assert (images[0] == images[1]).all()
    assert (images[0] == draw(pipe, generator=seeded(3)[0], height=48)).all()


def test_what_it_cannot_honour_raises(load):
    pipe = load()
    expected = draw(pipe)
    for prompt, arguments, cause in (
        (None, {}, "either prompt or prompt_embeds"),
        ([], {}, "at least one"),
        ("a", {"eta": 0.5}, "takes no eta"),
        ("a", {"cross_attention_kwargs": {"scale": 0.5}}, "accelerate"),
        ("a", {"height": 32.0}, "whole number"),
        ("a", {"generator": seeded(1, 2)}, "2 generators for 1 images"),
        ("a", {"latents": torch.zeros(1, 4, 8, 8)}, r"\[1, 4, 4, 4\]"),
        ("a", {"negative_prompt": ["b", "c"]}, "2 negative prompts"),
        ("a", {"image": [None]}, "one PIL image"),
        ("a", {"strength": 0.5}, "image-to-image"),
        (None, {"prompt_embeds": torch.zeros(1, 3, 5)}, "prompt_embeds of shape"),
        ("a", {"pooled_prompt_embeds": torch.zeros(1, 3)}, "takes no pooled"),
        ("a", {"callback_on_step_end": lambda *_: {"prompt_embeds": 0}}, "cannot change"),
        ("a", {"callback_on_step_end": lambda *_: pipe("a")}, "its own pipeline"),
        (
            "a",
            {"callback_on_step_end": halve, "callback_on_step_end_tensor_inputs": ["mask"]},
            "only latents",
        ),
    ):
        with pytest.raises((tinydiffusion.UsageError, tinydiffusion.Unsupported), match=cause):
            draw(pipe, prompt, **arguments)
    flow = diffusers.FlowMatchEulerDiscreteScheduler()
    for name, value in (("scheduler", "euler"), ("scheduler", flow), ("vae", None)):
        with pytest.raises(tinydiffusion.UsageError):
            setattr(pipe, name, value)
    assert (draw(pipe) == expected).all()


@pytest.mark.parametrize(
    "engine",
    ["fused", *map(slow, ("torch", "diffusers", "ort", "openvino", "compile", "mixed"))],
)
def test_threads_get_the_images_of_serial_calls(load, engine):
    pytest.importorskip(OPTIONAL.get(engine, "torch"))
    requests = [(prompt, side, seed) for prompt in PROMPTS for side in (32, 48) for seed in (1, 2)]
    with ThreadPoolExecutor(8) as pool:
        pipes = list(pool.map(lambda _: load(engine=engine, max_shapes=2), range(2)))

        def answer(number):
            prompt, side, seed = requests[number]
            return draw(pipes[number % 3 == 0], prompt, height=side, generator=seeded(seed))

        together = list(pool.map(answer, range(8)))
    assert torch.nn.Linear(1, 1).weight.device.type == "cpu"
    plain = stock(TINY)
    for number, (prompt, side, seed) in enumerate(requests):
        assert (together[number] == answer(number)).all()
        assert same(together[number], draw(plain, prompt, height=side, generator=seeded(seed)))
