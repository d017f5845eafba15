# A patch: what the pods of reducers.yaml and programs.yaml have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # The drain, and then the last checkpoint.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would be FANFOLD_* variables.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: fanfold
          env:
            - {name: FANFOLD_TLS_CERT, value: /etc/fanfold/tls/tls.crt}
            - {name: FANFOLD_TLS_KEY, value: /etc/fanfold/tls/tls.key}
            - {name: FANFOLD_TOKEN_FILE, value: /etc/fanfold/token/token}
            - {name: FANFOLD_DRAIN_TIMEOUT, value: 30s}
            - {name: FANFOLD_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          # The kubelet's own gRPC probe cannot speak TLS, so these ask through the Unix socket.
          startupProbe:
            exec: {command: [fanfold, health, --timeout=3s]}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 150  # Loading a large checkpoint takes minutes.
          readinessProbe:
            exec: {command: [fanfold, health, --timeout=3s]}
            timeoutSeconds: 5
            periodSeconds: 5
          livenessProbe:
            exec: {command: [fanfold, health, --timeout=8s]}
            timeoutSeconds: 10
            periodSeconds: 15
            failureThreshold: 4
          # The server takes its threads from the CPU limit, and half the memory limit for tensors.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/fanfold}
            - {name: tls, mountPath: /etc/fanfold/tls, readOnly: true}
            - {name: token, mountPath: /etc/fanfold/token, readOnly: true}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: tls, secret: {secretName: fanfold-tls, defaultMode: 288}}  # 0440
        - {name: token, secret: {secretName: fanfold-token, defaultMode: 288}}
