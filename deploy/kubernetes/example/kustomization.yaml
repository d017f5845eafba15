# kubectl apply -k deploy/kubernetes/example
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml, elastic.yaml]
configMapGenerator:
  - name: fanfold-train
    files: [train.py, elastic.py]
images:
  - name: fanfold-worker
    newName: registry.example/fanfold-worker  # Where you pushed the image of ./Dockerfile.
    newTag: 0.1.0
