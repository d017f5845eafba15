# Servers with stable names, for rounds and resident tensors. Workers list all of them, in order:
# fanfold-reducer-0.fanfold-reducer:50051,fanfold-reducer-1.fanfold-reducer:50051,...
apiVersion: v1
kind: Service
metadata:
  name: fanfold-reducer
spec:
  clusterIP: None
  # A restarting pod keeps its name in DNS, so that no worker caches its absence.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: reducer}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fanfold-reducer
spec:
  serviceName: fanfold-reducer
  replicas: 3
  podManagementPolicy: Parallel
  # A rolling update would end every strict job once for each pod. Delete the pods together instead.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: reducer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: reducer}
    spec:
      # Striping gains only where each reducer has a network link of its own.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: reducer}
      containers:
        - name: server
          env:
            - {name: FANFOLD_STATE_DIR, value: /var/lib/fanfold}
            - {name: FANFOLD_CHECKPOINT_INTERVAL, value: 5m}
            - {name: FANFOLD_SPILL_DIR, value: /var/spool/fanfold}
          # Keeps the pod off a node with no room to spill: one contribution for each worker.
          resources:
            requests: {ephemeral-storage: 10Gi}
          volumeMounts:
            - {name: state, mountPath: /var/lib/fanfold}
            - {name: spill, mountPath: /var/spool/fanfold}
      volumes:
        # The node's own disk, since no spilled byte has to last. It has no sizeLimit, which would
        # evict the pod where a full disk fails only one contribution.
        - {name: spill, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}  # For the checkpoint, the next one, and durable steps.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fanfold-reducer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: reducer}
