# Run with `usher test`. Paths are relative to this file.
apiVersion: pod-usher.io/v1
kind: PolicyTest
policy: policy.yaml
context: [nodes.yaml]  # Nodes, Namespaces and PlacementPolicies

cases:
  - name: the shop's pods run in its pool
    object: pod.yaml
    expect:
      rules: [shop-pool]
      fits: [shop-1]
      doesNotFit: [shop-2, general-1, virtual-kubelet]

  - name: other pods stay out of it
    object: pod.yaml
    namespace: blog
    expect:
      rules: []
      fits: [general-1]
      doesNotFit: [shop-1]

  - name: a pod that Zun cannot run is denied
    object:
      apiVersion: v1
      kind: Pod
      metadata: {name: agent, labels: {pod-usher.io/target: zun}}
      spec:
        hostNetwork: true
        containers: [{name: agent, image: nginx}]
    expect:
      denied: true
      because: spec.hostNetwork
