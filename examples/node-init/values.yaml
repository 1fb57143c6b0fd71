# Chart values: a script for each GKE node, and pods that wait for it. See docs/node-init.md.
# This policy takes the place of the default one.
# Needs: nodes with the folder /mnt/stateful_partition/home, as on Container-Optimized OS, and a namespace
# that allows privileged pods. Otherwise pods labelled needs-host-setup=true stay Pending.
nodeInit:
  host-setup:
    script: |
      cd /mnt/stateful_partition/home && echo hi > test.txt
    startupTaint: startup-taint.cluster-autoscaler.kubernetes.io/host-setup

policy:
  rules:
    - name: wait-for-host-setup
      match:
        podSelector: {matchLabels: {needs-host-setup: "true"}}
      requireNodeInit: [host-setup]
