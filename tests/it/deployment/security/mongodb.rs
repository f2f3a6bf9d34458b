//! MongoDB over TLS, with a password or a certificate.

use std::os::unix::fs::PermissionsExt;

use bson::{Bson, Document, doc};

use super::certificates::Certificates;
use super::*;
use crate::support::{ITEMS, Mongo, MongoSet, block_on, note};

fn documented_role(database: &str) -> Document {
    let manual = manual();
    let command = manual.split_once(".runCommand(").unwrap().1.split_once(")\n```").unwrap().0;
    serde_json::from_str(&command.replace("\"shop\"", &format!("{database:?}"))).unwrap()
}

/// Makes the service's logins fail in mid-course, in the way given.
fn break_logins(admin: &Mongo, mode: impl Into<Bson>, mut how: Document) {
    how.extend(doc! {"failCommands": ["saslContinue"], "appName": "viewkeeper"});
    admin.admin_command(doc! {"configureFailPoint": "failCommand", "mode": mode.into(), "data": how});
}

#[test]
fn mongodb_logins_rights_and_outages() {
    let certificates = Certificates::new();
    let [ca, server, key] = ["ca.crt", "server.pem", "members.key"].map(|file| certificates.path(file));
    std::fs::write(&key, "membersonly").unwrap();
    std::fs::set_permissions(&key, PermissionsExt::from_mode(0o600)).unwrap();
    let tls = ["--tlsMode=requireTLS", "--tlsAllowConnectionsWithoutCertificates", "--tlsCAFile", &ca];
    let options = [&tls[..], &["--tlsCertificateKeyFile", &server, "--keyFile", &key]].concat();
    let mut set = MongoSet::running_with(1, &options, &format!("&tls=true&tlsCAFile={ca}"));
    set.direct(0).command(doc! {"createUser": "root", "pwd": "root", "roles": ["root"]});
    let root = format!("{}&authSource=admin", set.url().replace("://", "://root:root@"));

    let fixture = Fixture::on("secure", None, Some(&root)).pausing().with_items(1);
    let (admin, name, address) = (&fixture.mongo, &fixture.name, set.members[0].address());
    admin.command(documented_role(name));
    admin.command(doc! {"createUser": "viewkeeper", "pwd": format!("{SECRET}@/"), "roles": ["viewkeeper"]});
    admin.command(doc! {"createUser": "reader", "pwd": SECRET, "roles": ["read"]});
    let by_certificate = doc! {"createUser": "CN=viewkeeper", "roles": [{"role": "viewkeeper", "db": name}]};
    block_on(admin.database.client().database("$external").run_command(by_certificate)).unwrap();

    let url = |login: &str, query: &str| format!("mongodb://{login}{address}/{name}?replicaSet=test{query}");
    let account = format!("viewkeeper:{SECRET}%40%2F@");
    let at = |url: String| with(&Vec::new(), &[("MONGODB_URL", &url), ("MONGODB_CA_CERT_PATH", &ca)]);
    let good = at(url(&account, ""));

    let refusals = [
        (at(url(&format!("viewkeeper:{SECRET}@"), "")), DENIED, "refused the login"),
        (at(url(&format!("nobody:{SECRET}@"), "")), DENIED, "refused the login"),
        (at(url(&format!("reader:{SECRET}@"), "")), DENIED, "Unauthorized"),
        (at(url("", "")), DENIED, "Unauthorized"),
        (with(&good, &[("MONGODB_CA_CERT_PATH", &certificates.path("stranger.crt"))]), DENIED, "is not trusted"),
        (
            with(&good, &[("MONGODB_CLIENT_CERT_PATH", &certificates.path("client.crt"))]),
            "FD_RTVU_E0003",
            "no private key",
        ),
        (at(url(&account, "&tls=false")), "FD_RTVU_E0003", "turns TLS off"),
        (at(url(&format!("viewkeeper:{SECRET}@/@"), "")), "FD_RTVU_E0003", "percent-encode"),
    ];
    assert_discreet(&run(&mut command(&fixture, &refusals[0].0, &["status"])).failure(DENIED));
    for (replica, code, cause) in refusals.map(|(variables, code, cause)| (start(&fixture, &variables), code, cause)) {
        assert_exits(&replica, code, cause);
    }

    // A login that is cut short is an outage, whether by a hang-up or by ShutdownInProgress.
    break_logins(admin, "alwaysOn", doc! {"closeConnection": true});
    fixture.set_pipeline(&ITEMS.replace("from: item}", "from: item, indexes: [{fields: [name]}]}"));
    let file = fixture.write("url", url(&account, ""));
    let replica = start(&fixture, &with(&good, &[("MONGODB_URL", ""), ("MONGODB_URL_FILE", file.to_str().unwrap())]));
    await_outage(&replica, "FD_RTVU_E4001");
    break_logins(admin, "alwaysOn", doc! {"errorCode": 91});
    await_outage(&replica, "failpoint");
    break_logins(admin, "off", doc! {});
    assert_flows(&fixture, &replica);
    operate(&fixture, &good, &replica);

    set.members[0].stop();
    await_outage(&replica, "FD_RTVU_E4001");
    set.members[0].start();
    assert_flows(&fixture, &replica);
    stop_discreet(replica);

    // `plan` rehearses a reload and a rebuild, and `inspect` reads a snapshot, with the role `read` alone.
    let reader = at(url(&format!("reader:{SECRET}@"), ""));
    run(&mut command(&fixture, &reader, &["inspect", "--view", "item_view", "--id", "1"])).success();
    let reloaded = ITEMS.replace("topic: note,", "topic: note, deletes: soft,");
    fixture.set_pipeline(&reloaded.replace("from: item", "from: item, fields: [id]"));
    let plan = run(&mut command(&fixture, &reader, &["plan", "--json"]));
    assert!(plan.stdout.contains("\"reloaded\"") && plan.stdout.contains("\"works\""), "{plan:#?}");

    // Without its index, the pipeline also needs the right to drop one.
    fixture.set_pipeline(ITEMS);
    let identity = [("MONGODB_CLIENT_CERT_PATH", &*certificates.path("client.pem"))];
    let replica = start(&fixture, &with(&at(url("", "&authMechanism=MONGODB-X509")), &identity));
    assert_flows(&fixture, &replica);
    eventually("the index is dropped", || {
        !admin.command(doc! {"listIndexes": "item_view"}).to_string().contains("by:name")
    });
    stop_discreet(replica);

    // A swap finds out in time that it may not rename.
    let privileges = [doc! {"resource": {"db": name, "collection": ""}, "actions": ["dropCollection"]}];
    admin.command(doc! {"revokePrivilegesFromRole": "viewkeeper", "privileges": &privileges[..]});
    fixture.set_pipeline(&ITEMS.replace("from: note}", "from: note, constants: {shape: new}, rollout: swap}"));
    fixture.send([note(1)]);
    let replica = start(&fixture, &good);
    assert!(replica.await_log("FD_RTVU_E6008")["message"].as_str().unwrap().contains("renameCollection"));
    assert_flows(&fixture, &replica);
    admin.command(doc! {"grantPrivilegesToRole": "viewkeeper", "privileges": &privileges[..]});
    eventually("the view is swapped", || admin.document("note_view", 1)["shape"] == "new");
    stop_discreet(replica);
}
