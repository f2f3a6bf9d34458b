//! Kubernetes (E8) codes. None of them stops a pipeline that is already running.

codes! {
    NO_CLUSTER = "8001", Exit, "No Kubernetes cluster is configured",
        "`--pipeline` reads a Pipeline resource, and there is neither a usable kubeconfig nor a pod's service account token.",
        "In a pod, let the service account's token be mounted. Elsewhere set KUBECONFIG, or give a file with -f.";
    API_UNREACHABLE = "8002", Wait, "The Kubernetes API server is unreachable",
        "The Pipeline resource cannot be read, or its status written. A running pipeline goes on; a pod that has just started has none until the API server answers.",
        "Check the API server, and that no NetworkPolicy stands between it and the pod.";
    API_REFUSED = "8003", Wait, "The Kubernetes API server refused a request",
        "The service account lacks a right, its token is not accepted, or the Pipeline CRD is missing or older than this release. A running pipeline goes on.",
        "Compare the Role and the CRD with those of this release's chart; `viewkeeper crd` prints the CRD.";
    RESOURCE_MISSING = "8004", Wait, "The Pipeline resource does not exist",
        "The namespace has no Pipeline of the name given to `--pipeline`. Deleting the resource stops no running pod and removes no data, but a pod that starts has nothing to run.",
        "Apply the resource; `kubectl get pipelines` lists those that exist.";
}
