# Two workers, which find each other through torchrun and average through the reducers.
apiVersion: v1
kind: Service
metadata:
  name: fanfold-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: fanfold-train}
  ports:
    - {name: rendezvous, port: 29500}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fanfold-train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A lost worker or reducer fails every rank, so each restart of the job counts once for each pod.
  backoffLimit: 8
  template:
    metadata:
      labels: {app.kubernetes.io/name: fanfold-train}
    spec:
      subdomain: fanfold-train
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
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=fanfold-train-0.fanfold-train
            - --master-port=29500
            - /job/train.py
          env:
            - name: FANFOLD_TARGET
              value: "fanfold-reducer-0.fanfold-reducer:50051,\
                      fanfold-reducer-1.fanfold-reducer:50051,\
                      fanfold-reducer-2.fanfold-reducer:50051"
            - {name: FANFOLD_TLS_CA, value: /etc/fanfold/tls/ca.crt}
            - {name: FANFOLD_TLS_SERVER_NAME, value: fanfold}
            - {name: FANFOLD_TOKEN_FILE, value: /etc/fanfold/token/token}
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
