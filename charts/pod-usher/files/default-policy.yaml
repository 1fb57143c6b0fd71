apiVersion: pod-usher.io/v1
kind: Policy
virtualNodes:
  zun:
    provider: Zun
rules:
  - name: to-zun
    match:
      podSelector: {matchLabels: {pod-usher.io/target: zun}}
    route: {to: zun}
