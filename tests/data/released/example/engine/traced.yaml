# mine/engine/traced.yaml
name: traced
_target_: traced.Traced
freeze: true
