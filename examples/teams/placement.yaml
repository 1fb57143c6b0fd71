# kubectl apply -n YOUR-NAMESPACE -f placement.yaml
# Needs: the chart value teamPolicies.enabled=true, and nodes labelled pool=batch. Without such nodes,
# pods labelled tier=batch stay Pending.
apiVersion: pod-usher.io/v1alpha1
kind: PlacementPolicy
metadata:
  name: placement
spec:
  rules:
    # Pods labelled tier=batch run on the batch pool, unless they need a GPU.
    - name: batch
      match:
        podSelector: {matchLabels: {tier: batch}}
      except:
        - requests: [nvidia.com/gpu]
      nodeSelector: {pool: batch}
      tolerations:
        - {key: pool, value: batch, effect: NoSchedule}
