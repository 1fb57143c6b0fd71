# The keys that 0.2.0 added. This file must load in every later release.
pools:
  spot:
    nodeSelector: {capacity: spot}
    taints: [{key: spot, value: "true", effect: NoSchedule}]
    maxOverflowPods: 5
  gpu:
    nodeSelector: {pool: gpu}
    taints: [{key: nvidia.com/gpu, value: present, effect: NoSchedule}]
    reservedFor:
      - requests: [nvidia.com/gpu]
      - namespaceSelector: {matchLabels: {gpu: "true"}}
    message: Für GPUs – fragen Sie das Plattform-Team.
    daemonSets: Patch
    allowDaemonSets: [network/*]
virtualNodes:
  zun:
    adapt: [limits, service-links]
rules:
  - {name: to-gpu, match: {requests: [nvidia.com/gpu]}, route: {to: gpu}}
  - {name: to-zun, match: {namespaces: [burst]}, route: {to: zun}}
  - {name: to-spot, match: {namespaces: [batch]}, route: {to: spot, when: Overflow}}
  - name: tenants
    match: {namespaces: [tenant-*]}
    message: Demandez un autre pool à l’équipe.
    remove: {nodeLabels: [agentpool], tolerations: [legacy]}
    nodeSelector: {pool: $(namespace.labels.pool)}
    topologySpreadConstraints:
      - {topologyKey: topology.kubernetes.io/zone}
    priorityClassName: batch-low
    schedulerName: volcano
