# The miniature inside the package: three shapes in six colours.
name: tiny
hub_id: null
resolution: 64
steps: 20
guidance: 3.0
prompts:
  - a red circle on a blue background
  - a yellow triangle on a black background
  - a green square on a white background
  - a white circle on a red background
  - a blue triangle on a yellow background
  - a black square on a green background
  - a yellow circle on a green background
  - a red triangle on a white background
  - a white square on a blue background
  - a blue circle on a black background
