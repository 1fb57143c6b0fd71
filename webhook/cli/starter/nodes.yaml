# Made-up nodes. For your own: kubectl get nodes -o yaml > nodes.yaml
apiVersion: v1
kind: Node
metadata: {name: general-1, labels: {pool: general}}
---
apiVersion: v1
kind: Node
metadata: {name: shop-1, labels: {pool: shop}}
spec:
  taints: [{key: pool, value: shop, effect: NoSchedule}]
---
apiVersion: v1
kind: Node
metadata: {name: shop-2, labels: {pool: shop}}
spec:
  taints: [{key: pool, value: shop, effect: NoSchedule}]
---
apiVersion: v1
kind: Node
metadata: {name: virtual-kubelet, labels: {type: virtual-kubelet}}
spec:
  taints: [{key: virtual-kubelet.io/provider, value: openstack, effect: NoSchedule}]
