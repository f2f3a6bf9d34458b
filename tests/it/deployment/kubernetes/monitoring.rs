//! The alerts, the dashboard and the scaling query, against promtool and against what the service really exports.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{of_kind, render};
use crate::gateway::Gateway;
use crate::support::{Cluster, Fixture, Prometheus, Record, eventually, eventually_some, repository, run, script};

fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("viewkeeper_"))
        .collect()
}

fn with_gateway() -> Value {
    json!({"alerts": {"enabled": true}, "gateway": {"enabled": true, "tokens": {"name": "senders"}}})
}

#[track_caller]
fn assert_documented(page: &str, manual: &str) {
    let text = read(manual);
    let exported = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let documented = text.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let documented: BTreeSet<_> = documented.filter(|name| name.starts_with("viewkeeper_")).collect();
    assert_eq!(exported.collect::<BTreeSet<_>>(), documented, "the metrics in {manual}");
}

#[test]
fn each_alert_has_a_case_that_fires_one_that_does_not_and_a_runbook_section() {
    let objects = render("shop", &with_gateway());
    let rules = &of_kind(&objects, "PrometheusRule")["spec"];
    let folder = TempDir::new().unwrap();
    let cases = read("tests/it/deployment/kubernetes/alerts.yaml");
    std::fs::write(folder.path().join("rules.yaml"), rules.to_string()).unwrap();
    std::fs::write(folder.path().join("cases.yaml"), &cases).unwrap();
    // The first call may download it, which has no deadline.
    assert!(script("promtool").arg("--version").output().unwrap().status.success(), "see: scripts/promtool --version");
    run(script("promtool").current_dir(&folder).args(["test", "rules", "cases.yaml"])).success();

    let cases: Value = serde_saphyr::from_str(&cases).unwrap();
    for rule in items(&rules["groups"][0]["rules"]) {
        let name = rule["alert"].as_str().unwrap();
        let own = items(&cases["tests"]).flat_map(|test| items(&test["alert_rule_test"]));
        let fires: BTreeSet<_> =
            own.filter(|case| case["alertname"] == name).map(|case| items(&case["exp_alerts"]).count() > 0).collect();
        assert_eq!(fires, [false, true].into(), "the cases of {name}");
        let (runbook, manual) = match name.starts_with("ViewkeeperGateway") {
            true => ("docs/gateway.md", "docs/gateway.md"),
            false => ("docs/runbook.md", "docs/monitoring.md"),
        };
        assert_eq!(rule["annotations"]["runbook_url"], format!("{runbook}#{}", name.to_lowercase()));
        let is_heading = |line: &str| line.starts_with('#') && line.trim_start_matches(['#', ' ']) == name;
        assert!(read(runbook).lines().any(is_heading), "{runbook} has no section {name}");
        assert!(read(manual).contains(name), "{manual} lacks {name}");
    }
}

#[test]
fn prometheus_finds_every_metric_in_use_and_the_paused_topic_alert_fires() {
    let fixture = Fixture::new("alert").pausing();
    fixture.set_pipeline(&format!(
        "sources: [{{name: shop, heartbeatTopic: {}, maxSilenceSeconds: 3600}}]
projections: [{{name: item, topic: item, key: [id]}}]
views: [{{name: items, from: item}}]",
        fixture.topic("item")
    ));
    fixture.create_topics(&["item"], 1);
    let replica = fixture.start();

    let values = json!({
        "alerts": {"enabled": true, "rules": {"topicPaused": {"for": "0s"}}},
        "podMonitor": {"enabled": true},
        "dashboard": {"enabled": true},
        "keda": {"enabled": true, "prometheusUrl": "http://prometheus:9090"},
    });
    let objects = render(&fixture.name, &values);
    let rules = &of_kind(&objects, "PrometheusRule")["spec"];
    // What the Prometheus Operator would make of the PodMonitor.
    let endpoint = &of_kind(&objects, "PodMonitor")["spec"]["podMetricsEndpoints"][0];
    let mut labels = json!({"namespace": Cluster::NAMESPACE, "pod": "pod-1"});
    labels[endpoint["relabelings"][0]["targetLabel"].as_str().unwrap()] =
        endpoint["relabelings"][0]["replacement"].clone();
    replica.await_ready();
    let mut prometheus = Prometheus::scraping(replica.port, endpoint["path"].as_str().unwrap(), &labels, rules);

    fixture.send([Record::row("item", json!({"id": 1})).committed(1)]);
    fixture.await_ids("items", [1]);
    eventually("the topic is scraped", || !prometheus.query("viewkeeper_topic_paused == 0").is_empty());
    let firing = r#"ALERTS{alertstate="firing"}"#;
    assert_eq!(prometheus.query(firing), [Value::Null; 0]);

    // A heartbeat, which changes nothing, and then the poison.
    fixture.send([Record::raw("item", r#"{"serverName":"shop"}"#, r#"{"ts_ms":1}"#), Record::malformed("item", 2)]);
    let alert = eventually_some("an alert fires", || prometheus.query(firing).pop());
    assert_eq!(alert["metric"]["alertname"], "ViewkeeperTopicPaused");
    assert_eq!(alert["metric"]["topic"], fixture.topic("item"));

    let dashboard = of_kind(&objects, "ConfigMap")["data"]["viewkeeper.json"].as_str().unwrap();
    let scaling = of_kind(&objects, "ScaledObject")["spec"]["triggers"][0]["metadata"]["query"].as_str().unwrap();
    for name in metric_names(&format!("{rules} {dashboard} {scaling}")) {
        eventually(&format!("the service exports {name}"), || !prometheus.query(name).is_empty());
    }
    let dashboard: Value = serde_json::from_str(dashboard).unwrap();
    for target in items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"])) {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        let query = query.replace("$namespace", Cluster::NAMESPACE).replace("$pipeline", &fixture.name);
        eventually(&format!("{query} has data"), || !prometheus.query(&query).is_empty());
    }
    eventually("the paused topic's lag asks for no replicas", || {
        prometheus.query(&format!("{scaling} == 0 and sum(viewkeeper_consumer_lag) > 0")).len() == 1
    });

    assert_documented(&replica.metrics().0, "docs/monitoring.md");
}

#[test]
fn prometheus_finds_the_gateways_metrics_and_the_blocked_topic_alert_fires() {
    let fixture = Fixture::new("gateway-alert");
    fixture.set_pipeline("projections: [{name: item, topic: item, key: [id]}]");
    let gateway = Gateway::start(&fixture);
    let mut values = with_gateway();
    values["alerts"]["rules"] = json!({"gatewayTopicBlocked": {"for": "0s"}});
    let objects = render(&fixture.name, &values);
    let rules = &of_kind(&objects, "PrometheusRule")["spec"];
    let labels = json!({"namespace": Cluster::NAMESPACE, "pipeline": fixture.name, "pod": "pod-1"});
    let mut prometheus = Prometheus::scraping(gateway.process.port, "/-/metrics", &labels, rules);

    let alert = eventually_some("an alert fires", || prometheus.query(r#"ALERTS{alertstate="firing"}"#).pop());
    assert_eq!(alert["metric"]["alertname"], "ViewkeeperGatewayTopicBlocked");
    assert_eq!(alert["metric"]["topic"], fixture.topic("item"));
    // No alert of the updater may see a gateway's series.
    for name in metric_names(&rules.to_string()) {
        assert_eq!(!prometheus.query(name).is_empty(), name.starts_with("viewkeeper_gateway_"), "{name}");
    }
    assert_documented(&gateway.process.metrics().0, "docs/gateway.md");
}
