# The shop's Deployments fill the real nodes first. A pod that then waits for two minutes,
# which gives a cluster autoscaler its chance, may go to Zun. At most five do at once.
# Needs: a Zun virtual node and Usher's controller. Without them, pods keep to the real nodes.
apiVersion: pod-usher.io/v1
kind: Policy

virtualNodes:
  zun:
    provider: Zun
    daemonSets: Patch
    maxOverflowPods: 5

rules:
  - name: burst
    match: {namespaces: [shop-*], ownerKinds: [Deployment]}
    route: {to: zun, when: Overflow, after: 2m}
