# Pods labelled pod-usher.io/target=zun run on Zun, and no DaemonSet does.
apiVersion: pod-usher.io/v1
kind: Policy

virtualNodes:
  zun:
    provider: Zun
    daemonSets: Patch
    checks:
      node-labels: Deny # rather than leave the pod Pending

rules:
  - name: to-zun
    match:
      podSelector: {matchLabels: {pod-usher.io/target: zun}}
    route: {to: zun}
