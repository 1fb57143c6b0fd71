# Every key, as the first release read it. This file must load in every later one.
apiVersion: pod-usher.io/v1
kind: Policy
mode: Enforce
virtualNodes:
  zun:
    provider: Zun
    nodeLabel: {key: type, value: virtual-kubelet}
    nodeNames: [virtual-kubelet]
    taints:
      - {key: virtual-kubelet.io/provider, value: openstack, effect: NoSchedule}
    checks: {probes: Ignore}
    daemonSets: Patch
    allowDaemonSets: [monitoring/*]
    maxOverflowPods: 5
nodeInit:
  disks:
    daemonSet: {namespace: pod-usher, name: disks}
    track: Boot
    startupTaint: example.com/disks
unstableNodes: {flaps: 3, within: 15m, clearAfter: 1h30m, maxShare: 50%}
rules:
  - name: burst
    match: {namespaces: [shop-*], images: ["*/web:*"], serviceAccounts: [web]}
    route: {to: zun, when: Overflow, after: 45s}
  - name: pools
    match:
      - namespaceSelector: {matchLabels: {own-pool: "true"}}
      - ownerKinds: [Job]
    except:
      - requests: [nvidia.com/gpu]
      - podSelector: {matchExpressions: [{key: shared, operator: In, values: ["yes"]}]}
    mode: Enforce
    onConflict: Skip
    nodeSelector: {pool: $(namespace)}
    tolerations:
      - {key: pool, operator: Equal, value: $(namespace), effect: NoExecute, tolerationSeconds: 60}
    excludeHosts: [old-1]
    excludeNodes: [spot-*]
    nodeAffinity:
      required:
        - matchExpressions: [{key: cores, operator: Gt, values: ["4"]}]
          matchFields: [{key: metadata.name, operator: NotIn, values: [old-2]}]
      preferred:
        - weight: 50
          preference: {matchExpressions: [{key: spot, operator: Exists}]}
    requireNodeInit: [disks]
    avoidUnstableNodes: true
