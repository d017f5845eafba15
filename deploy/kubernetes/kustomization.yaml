# kubectl apply -k deploy/kubernetes
#
# Needs the Secrets fanfold-tls and fanfold-token, which docs/operating.md shows how to make.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [reducers.yaml, programs.yaml]
patches:
  - path: server-pod.yaml
    target: {kind: StatefulSet|Deployment}
images:
  - name: fanfold
    newName: registry.example/fanfold  # Where you pushed the image.
    newTag: 0.1.0
