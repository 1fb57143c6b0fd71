# Pods labelled pod-usher.io/target=zun run on Zun, and no DaemonSet does.
# Needs: a Zun virtual node. Without one, the labelled pods stay Pending.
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
