# The policy that the README installs.
# Needs: a Zun virtual node, for pods labelled pod-usher.io/target=zun. All other pods run on any cluster.
apiVersion: pod-usher.io/v1
kind: Policy

virtualNodes:
  zun: {provider: Zun}

rules:
  - name: to-zun
    match: {podSelector: {matchLabels: {pod-usher.io/target: zun}}}
    route: {to: zun}

  - name: batch
    match: {ownerKinds: [Job]}
    excludeHosts: [hostname1, hostname2]
    tolerations: [{key: spot, operator: Exists}]
