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
    let rounded = json!({"name": "v", "from": "customer", "constants": {"a": [9_007_199_254_740_993_i64]}});
    let cases = [
        (json!({"replica": 2}), "replica"),
        (json!({"kafka": {"sasl": {"password": "hunter2"}}}), "password"),
        (json!({"alerts": {"rules": {"lagHigh": {"record": 5}}}}), "record"),
        (json!({"onError": "skip"}), "onError"),
        (json!({"replicaMode": "active"}), "replicaMode"),
        (json!({"replicaMode": "standby", "keda": {"enabled": true, "prometheusUrl": "http://p"}}), "replicaMode"),
        (
            json!({
                "pipeline": {"spec": {"sources": [{"name": "shop", "transactionTopic": "shop.transaction"}]}},
                "keda": {"enabled": true, "prometheusUrl": "http://p"},
            }),
            "one replica then does all the work",
        ),
        (json!({"kafka": {"brokers": ""}}), "set kafka.brokers"),
        (json!({"mongodb": {"urlSecret": {"name": ""}}}), "set mongodb.urlSecret.name"),
        (json!({"mongodb": {"url": "mongodb://db/a"}}), "not both"),
        (json!({"alerts": {"routingLabels": {"on-call": "a"}}}), "on-call"),
        (json!({"kafka": {"tls": {"cert": {"name": "c"}}}}), "kafka.tls.key.name"),
        (json!({"env": [{"name": "SHUTDOWN_TIMEOUT_MS", "value": "90000"}]}), "env sets SHUTDOWN_TIMEOUT_MS"),
        (json!({"pipeline": {"spec": {"views": [rounded]}}}), "$numberLong"),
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

#[test]
fn no_secret_is_rendered_in_clear() {
    let mongodb = |url: &str| json!({"mongodb": {"url": url, "urlSecret": {"name": ""}}});
    let property = |name: &str, value: &str| json!({"kafka": {"properties": {name: value}}});
    let variable = |name: &str, value: &str| json!({"env": [{"name": name, "value": value}]});
    let registry = |url: &str| json!({"schemaRegistry": {"url": url}});
    let sidecar = json!({"name": "a", "env": [{"name": "API_TOKEN", "value": "hunter2"}]});
    for values in [
        mongodb("mongodb://me:hunter2@db/a"),
        mongodb("mongodb+srv://me:hunter2/x@db/a"),
        mongodb("mongodb://db/a?tls=true&tlsCertificateKeyFilePassword=hunter2"),
        mongodb("mongodb://db/a?authMechanismProperties=AWS_SESSION_TOKEN:hunter2"),
        registry("https://me:hunter2@registry"),
        registry("https://hunter2@registry"),
        property("ssl.key.password", "hunter2"),
        property("ssl.keystore.password", "hunter2"),
        property("ssl.key.pem", "hunter2"),
        property("sasl.oauthbearer.client.secret", "hunter2"),
        property("sasl.oauthbearer.assertion.private.key.passphrase", "hunter2"),
        variable("KAFKA_SASL_PASSWORD", "hunter2"),
        variable("KAFKA_PROPERTIES", "client.rack=a\nsasl.password = hunter2"),
        json!({"kafka": {"sasl": {"oauth": {"baseUrl": "https://me:hunter2@login"}}}}),
        json!({"keda": {"enabled": true, "prometheusUrl": "http://me:hunter2@prometheus"}}),
        json!({"gateway": {"extraContainers": [sidecar]}}),
        json!({"initContainers": [{"name": "a", "args": ["--uri=mongodb://me:hunter2@db:27017/a"]}]}),
        json!({"podAnnotations": {"a": "postgres://me:hunter2@db"}}),
        mongodb("mongodb://me:hunter2?x@db/a"),
        mongodb("mongodb://me:123,hunter2@db/a"),
        variable("KAFKA_SASL_PASSWORD", "&hunter2"),
        variable("MYSQL_PWD", "hunter2"),
    ] {
        let message = template("shop", &values).failure("holds a password or another secret");
        assert!(!message.contains("hunter2"), "{message}");
    }
    for values in [
        mongodb("mongodb://CN=me@db:27017/a?authMechanism=MONGODB-X509&appName=me@work"),
        mongodb("mongodb://db:27017,other:27017/a?appName=@me@"),
        property("sasl.oauthbearer.token.endpoint.url", "https://token:8443/token"),
        variable("ALLOW_EMPTY_PASSWORD", "yes"),
        variable("KAFKA_SASL_PASSWORD", "vault:secret/data/kafka#password"),
        variable("CHART", "oci://registry:5000/a@sha256:abc https://git@server/a.git"),
        json!({"env": [{"name": "TLS_SECRET", "value": "my-tls"}], "notSecret": ["TLS_SECRET"]}),
        variable("KAFKA_SASL_PASSWORD_FILE", "/vault/password"),
        variable("SCHEMA_REGISTRY_URL", "https://me:$(PASSWORD)@registry"),
    ] {
        template("shop", &values).success();
    }
}

#[test]
fn a_platform_teams_settings_reach_every_object() {
    let container = |name: &str| json!([{"name": name, "image": "tools"}]);
    let on = json!({"enabled": true});
    let values = json!({
        "commonLabels": {"team": "data", "app.kubernetes.io/name": "other"},
        "rbac": {"create": false},
        "initContainers": container("first"),
        "extraContainers": container("beside"),
        "gateway": {"enabled": true, "tokens": {"name": "senders"}, "extraContainers": container("proxy")},
        "alerts": {"enabled": true, "routingLabels": {"team": "data"}, "rules": {"absent": {"labels": {"team": "sre"}}}},
        "podMonitor": on, "dashboard": on, "networkPolicy": on,
    });
    let objects = render("shop", &values);
    for object in &objects {
        assert!(!object["kind"].as_str().unwrap().starts_with("Role"));
        assert!(!object["spec"]["selector"].to_string().contains("team"), "{object}");
        for metadata in [&object["metadata"], &object["spec"]["template"]["metadata"]].iter().filter(|it| !it.is_null())
        {
            assert_eq!(metadata["labels"]["team"], "data", "{object}");
            assert_ne!(metadata["labels"]["app.kubernetes.io/name"], "other");
        }
    }
    let names = |kind, list: &str| {
        let containers = of_kind(&objects, kind)["spec"]["template"]["spec"][list].as_array().into_iter().flatten();
        Vec::from_iter(containers.map(|container| container["name"].as_str().unwrap()))
    };
    assert_eq!(names("Deployment", "initContainers"), ["first"]);
    assert_eq!(names("Deployment", "containers"), ["viewkeeper", "beside"]);
    assert_eq!(names("StatefulSet", "containers"), ["gateway", "proxy"]);
    assert_eq!(names("Job", "containers"), ["await-spec"]);
    for rule in of_kind(&objects, "PrometheusRule")["spec"]["groups"][0]["rules"].as_array().unwrap() {
        assert_eq!(rule["labels"]["team"], if rule["alert"] == "ViewkeeperAbsent" { "sre" } else { "data" });
    }
}

/// `helm upgrade --reuse-values` renders the new templates with the old chart's values.
#[test]
fn values_that_are_new_may_be_absent() {
    let absent = json!({"rbac": null, "awaitSpec": null, "commonLabels": null, "initContainers": null,
        "extraContainers": null, "alerts": {"enabled": true, "routingLabels": null, "rules": {"specRefused": null}}});
    let objects = render("shop", &absent);
    of_kind(&objects, "RoleBinding");
    of_kind(&objects, "Job");
}

#[test]
fn the_rollout_changes_with_the_pods_and_not_with_the_spec() {
    let rollout = |values: Value| {
        let objects = render("shop", &values);
        let variable = &of_kind(&objects, "Deployment")["spec"]["template"]["spec"]["containers"][0]["env"][0];
        let annotation = &of_kind(&objects, "Pipeline")["metadata"]["annotations"]["viewkeeper.dev/rollout"];
        assert_eq!(variable, &json!({"name": "ROLLOUT_ID", "value": annotation}));
        annotation.clone()
    };
    let first = rollout(json!({}));
    assert_eq!(rollout(json!({"replicas": 3, "onError": "pause", "pipeline": {"spec": {"views": []}}})), first);
    assert_ne!(rollout(json!({"image": {"tag": "next"}})), first);
}
