# Two workers of a durable elastic job, which loses no step when a reducer or a worker restarts.
apiVersion: batch/v1
kind: Job
metadata:
  name: fanfold-elastic
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 8
  template:
    metadata:
      labels: {app.kubernetes.io/name: fanfold-elastic}
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: fanfold-worker
          command: [python, /job/elastic.py]
          env:
            - name: FANFOLD_TARGET
              value: "fanfold-reducer-0.fanfold-reducer:50051,\
                      fanfold-reducer-1.fanfold-reducer:50051,\
                      fanfold-reducer-2.fanfold-reducer:50051"
            - {name: FANFOLD_TLS_CA, value: /etc/fanfold/tls/ca.crt}
            - {name: FANFOLD_TLS_SERVER_NAME, value: fanfold}
            - {name: FANFOLD_TOKEN_FILE, value: /etc/fanfold/token/token}
            - {name: SECONDS_PER_STEP, value: "0.3"}
          resources:
            limits: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: job, mountPath: /job, readOnly: true}
            - {name: ca, mountPath: /etc/fanfold/tls, readOnly: true}
            - {name: token, mountPath: /etc/fanfold/token, readOnly: true}
      volumes:
        - {name: job, configMap: {name: fanfold-train}}
        # Only the authority: the servers' key stays out of the workers.
        - {name: ca, secret: {secretName: fanfold-tls, items: [{key: ca.crt, path: ca.crt}]}}
        - {name: token, secret: {secretName: fanfold-token, defaultMode: 288}}  # 0440
