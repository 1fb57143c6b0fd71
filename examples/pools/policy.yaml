# GPU nodes are for pods that request a GPU. The shop's Deployments are spread over zones,
# and may use up to ten places on spot nodes once they have waited two minutes for another node.
# Needs: nodes with these labels and taints, and Usher's controller for the overflow.
apiVersion: pod-usher.io/v1
kind: Policy

pools:
  gpu:
    nodeSelector: {pool: gpu}
    taints: [{key: nvidia.com/gpu, value: present, effect: NoSchedule}]
    reservedFor:
      - requests: [nvidia.com/gpu]
      - namespaces: [gpu-operator]
    message: Request a GPU to run here.
    daemonSets: Patch
  spot:
    nodeSelector: {karpenter.sh/capacity-type: spot}
    taints: [{key: spot, value: "true", effect: NoSchedule}]
    maxOverflowPods: 10

rules:
  - name: to-gpu
    match: {requests: [nvidia.com/gpu]}
    route: {to: gpu}
  - name: spread
    match: {namespaces: [shop-*], ownerKinds: [Deployment]}
    topologySpreadConstraints:
      - {topologyKey: topology.kubernetes.io/zone}
  - name: burst
    match: {namespaces: [shop-*], ownerKinds: [Deployment]}
    except:
      - requests: [nvidia.com/gpu]
    route: {to: spot, when: Overflow, after: 2m}
