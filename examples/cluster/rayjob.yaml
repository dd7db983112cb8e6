# For KubeRay. Build the image from the Dockerfile beside this file and put it where your nodes can pull it. Then:
#   kubectl create secret generic raybus --from-literal journal=redis://default:PASSWORD@redis:6379
#   kubectl apply --filename examples/cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: word-count
spec:
  entrypoint: python /home/ray/job.py
  shutdownAfterJobFinishes: true
  # Each retry gets a new cluster, and resumes the open runs from the journal.
  backoffLimit: 2
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray starts no cluster without a token. KubeRay generates one only with this setting.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: raybus-job:0.1
              env:
                # A pod's disk is deleted with the pod, so the journal is on a server.
                - name: RAYBUS_JOURNAL
                  valueFrom:
                    secretKeyRef: {name: raybus, key: journal}
              resources:
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: raybus-job:0.1
                resources:
                  limits: {cpu: "1", memory: 2Gi}
