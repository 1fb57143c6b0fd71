apiVersion: pod-usher.io/v1
kind: Policy

virtualNodes:
  zun: {provider: Zun}

nodeInit:
  host-setup:
    daemonSet: {namespace: pod-usher, name: host-setup}

rules:
  - name: to-zun
    match: {podSelector: {matchLabels: {pod-usher.io/target: zun}}}
    route: {to: zun}

  - name: batch
    match: {ownerKinds: [Job]}
    tolerations: [{key: spot, operator: Exists}]
    excludeHosts: [hostname1, hostname2]
    requireNodeInit: [host-setup]
