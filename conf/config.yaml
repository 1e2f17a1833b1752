defaults:
  - schema               # the type of every key below
  - _self_
  - model: tiny          # what to run
  - engine: torch        # how
  - provider: auto       # where
  - resolution: native
  - scheduler: default
  - experiment: null     # a preset sweep; it comes last, so it may set anything above

weights: pretrained      # or random, a hub id, a diffusers folder, a .safetensors file
precision: auto          # fp32 on a CPU, the model's half type on a GPU; or fp32, fp16, bf16, int8

# The work. null takes the model's own value.
height: null             # height and width beat `resolution`; either alone gives a square
width: null
steps: null
guidance: null           # 1 or less turns guidance off
batch_size: 1
seed: 0
prompt: null
negative_prompt: ""
prompts_file: null
lpw: false               # prompts beyond 77 tokens, with (word:1.3), ((word)) and [word] weights
memory: normal           # low keeps the weights on disk, or on a GPU on the host

# Add-ons.
init_image: null         # image-to-image
strength: null           # the share of the steps that it runs; null: the pipeline's default
controlnet: null         # scribble, a hub id or a folder
control_image: null      # null: a built-in drawing
control_scale: 1.0
lora: null               # .safetensors files, joined with +
lora_scale: 1.0
vae: null                # taesd, a hub id or a folder
safety_checker: false
refiner: null            # after SDXL: true, a hub id or a folder
refiner_strength: 0.3
t5: true                 # SD3 also runs without its largest text encoder

# Lossy: these trade fidelity for speed, and are labelled wherever they show.
deep_cache: 1            # N runs the whole UNet at every Nth step, and reuses its deep features
guidance_until: 1.0      # the share of the steps that keep their guidance

# The method.
part: pipeline           # or unet, attention: time only that
profile: false           # a table of operators and a Chrome trace, from an extra pass
warmup: 1                # untimed generations
runs: 5                  # timed generations
rounds: 1                # repeats of the whole grid, each in new processes
threads: null            # null: every physical core that the process may use
verify: true             # compare with the stock fp32 pipeline
timeout: null            # seconds a cell, its downloads and builds included

# Places.
label: null              # a name for this machine in results
cache_dir: null          # null: the user's cache folder
tracking:
  enabled: true
  uri: null              # null: MLFLOW_TRACKING_URI, else outputs/mlflow.db
  experiment: tinydiffusion
