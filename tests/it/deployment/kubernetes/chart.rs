//! What the Helm chart renders and which values it rejects, without a cluster.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{of_kind, render, template};
use crate::support::{helm, repository, run, script, tool};

fn files(folder: &Path) -> BTreeMap<String, String> {
    let read = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry.unwrap();
        (entry.file_name().into_string().unwrap(), std::fs::read_to_string(entry.path()).unwrap())
    };
    std::fs::read_dir(folder).unwrap().map(read).collect()
}

#[test]
fn the_crd_and_the_plain_manifests_have_not_drifted() {
    let fresh = TempDir::new().unwrap();
    tool("helm");
    run(script("manifests").arg(env!("CARGO_BIN_EXE_viewkeeper")).arg(fresh.path())).success();
    for folder in ["helm/crds", "k8s/crd", "k8s/shop"] {
        assert!(files(&fresh.path().join(folder)) == files(&repository(folder)), "{folder} is stale: make manifests");
    }
    let chart: Value =
        serde_saphyr::from_str(&std::fs::read_to_string(repository("helm/Chart.yaml")).unwrap()).unwrap();
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2], "helm/Chart.yaml");
}

#[test]
fn the_chart_passes_lint() {
    let home = TempDir::new().unwrap();
    run(helm("helm", home.path()).args(["lint", "--strict", "helm", "-f", "k8s/values.yaml"])).success();
}

#[test]
fn mistakes_in_the_values_are_refused_by_name() {
    let view = json!({"name": "v", "from": "customer", "embeds": []});
    let cases = [
        (json!({"replica": 2}), "replica"),
        (json!({"kafka": {"sasl": {"password": "hunter2"}}}), "password"),
        (json!({"alerts": {"rules": {"lagHigh": {"record": 5}}}}), "record"),
        (json!({"onError": "skip"}), "onError"),
        (json!({"replicaMode": "active"}), "replicaMode"),
        (json!({"replicaMode": "standby", "keda": {"enabled": true, "prometheusUrl": "http://p"}}), "replicaMode"),
        (json!({"kafka": {"brokers": ""}}), "set kafka.brokers"),
        (json!({"mongodb": {"urlSecret": {"name": ""}}}), "set mongodb.urlSecret.name"),
        (json!({"mongodb": {"url": "mongodb://db/a"}}), "not both"),
        (json!({"mongodb": {"url": "mongodb://me:pw@db/a", "urlSecret": {"name": ""}}}), "holds a password"),
        (json!({"kafka": {"tls": {"cert": {"name": "c"}}}}), "kafka.tls.key.name"),
        (json!({"env": [{"name": "SHUTDOWN_TIMEOUT_MS", "value": "90000"}]}), "env sets SHUTDOWN_TIMEOUT_MS"),
        (json!({"keda": {"enabled": true}}), "keda.prometheusUrl"),
        (json!({"pipeline": {"spec": {"views": [view]}}}), r#"pipeline.spec.views[0] has no field "embeds""#),
    ];
    for (values, message) in cases {
        template("shop", &values).failure(message);
    }
}

#[test]
fn credentials_and_certificates_come_from_secrets() {
    let values = json!({
        "shutdownTimeoutSeconds": 45,
        "kafka": {
            "sasl": {"password": {"name": "account"}},
            "tls": {"ca": {"name": "cluster-ca"}, "cert": {"name": "account"}, "key": {"name": "account", "key": "user.key"}},
            "properties": {"fetch.max.bytes": 52428800, "client.rack": "a"},
        },
    });
    let objects = render("shop", &values);
    let pod = &of_kind(&objects, "Deployment")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    let variable = |name: &str| container["env"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    let password = &variable("KAFKA_SASL_PASSWORD")["valueFrom"]["secretKeyRef"];
    assert_eq!(password, &json!({"name": "account", "key": "password"}));
    assert_eq!(variable("KAFKA_PROPERTIES")["value"], "client.rack=a\nfetch.max.bytes=52428800");
    assert_eq!(variable("SHUTDOWN_TIMEOUT_MS")["value"], "45000");
    assert_eq!(pod["terminationGracePeriodSeconds"], 55);

    let mount = container["volumeMounts"][0]["mountPath"].as_str().unwrap();
    let sources = pod["volumes"][0]["projected"]["sources"].as_array().unwrap();
    for (name, secret, key) in [
        ("CA_CERT_PATH", "cluster-ca", "ca.crt"),
        ("KAFKA_CLIENT_CERT_PATH", "account", "tls.crt"),
        ("KAFKA_CLIENT_KEY_PATH", "account", "user.key"),
    ] {
        let path = variable(name)["value"].as_str().unwrap().strip_prefix(&format!("{mount}/")).unwrap();
        let source = json!({"secret": {"name": secret, "items": [{"key": key, "path": path}]}});
        assert!(sources.contains(&source), "{name}: {sources:?}");
    }
}

#[test]
fn keda_owns_the_replica_count() {
    let objects = render("shop", &json!({"keda": {"enabled": true, "prometheusUrl": "http://prometheus:9090"}}));
    let deployment = of_kind(&objects, "Deployment");
    assert_eq!(deployment["spec"].get("replicas"), None);
    assert_eq!(of_kind(&objects, "ScaledObject")["spec"]["scaleTargetRef"]["name"], deployment["metadata"]["name"]);
}
