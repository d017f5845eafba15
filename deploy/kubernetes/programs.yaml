# Interchangeable servers behind fanfold-programs:50051, for programs with no resident tensor.
apiVersion: v1
kind: Service
metadata:
  name: fanfold-programs
spec:
  selector: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: programs}
  # A client's lanes are further connections, and work only if they reach the pod of its first.
  sessionAffinity: ClientIP
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fanfold-programs
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: programs}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: programs}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: programs}
      containers:
        - name: server
          # The Service drops the pod before it drains, so that a client which dials again gets another.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fanfold-programs
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fanfold, app.kubernetes.io/component: programs}
