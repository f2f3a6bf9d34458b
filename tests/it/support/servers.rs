//! Private servers, for tests that stop them or need their own settings. All are killed when dropped.

use std::ffi::OsString;
use std::process::Command;

use bson::{Document, doc};
use tempfile::TempDir;

use super::command::{Process, tail};
use super::wait::retry;
use super::{Mongo, block_on, eventually, eventually_some, free_port, run, script, tool};

/// One run of `scripts/server` after another, on the same data.
struct Server {
    arguments: Vec<OsString>,
    /// What its log says once it serves.
    ready: &'static str,
    // Declared before the folder, so that it dies before its files go.
    process: Option<Process>,
    folder: TempDir,
}

impl Server {
    fn new(kind: &str, port: u16, ready: &'static str) -> Self {
        // An install must not count against the deadline for starting.
        tool(if kind == "mongos" { "mongod" } else { kind });
        let folder = TempDir::with_prefix(format!("viewkeeper-{kind}-")).unwrap();
        let arguments = vec![kind.into(), folder.path().into(), port.to_string().into()];
        Self { arguments, ready, process: None, folder }
    }

    fn start(&mut self) {
        assert!(self.process.is_none(), "the server is running already");
        let log = self.folder.path().join("log");
        let process = self.process.insert(Process::spawn(script("server").args(&self.arguments), &log));
        eventually("the server has started", || {
            assert_eq!(process.status(), None, "the server exited:\n{}", tail(&log));
            String::from_utf8_lossy(&std::fs::read(&log).unwrap()).contains(self.ready)
        });
    }

    fn end(&mut self, signal: &str) {
        let mut process = self.process.take().expect("the server is running");
        process.signal(signal);
        process.wait().expect("the server did not stop");
    }

    fn back_up(&mut self) {
        self.end("TERM");
        run(Command::new("cp").args(["-R", "data", "backup"]).current_dir(&self.folder)).success();
        self.start();
    }

    fn restore(&mut self) {
        self.end("KILL");
        let folder = self.folder.path();
        std::fs::remove_dir_all(folder.join("data")).unwrap();
        std::fs::rename(folder.join("backup"), folder.join("data")).unwrap();
        self.start();
    }
}

pub struct KafkaServer {
    pub port: u16,
    controller_port: u16,
    server: Server,
}

impl KafkaServer {
    /// A broker that has its ports but is not running yet.
    pub fn stopped() -> Self {
        let (port, controller_port) = (free_port(), free_port());
        let mut server = Server::new("kafka", port, "Kafka Server started");
        server.arguments.push(controller_port.to_string().into());
        Self { port, controller_port, server }
    }

    pub fn running() -> Self {
        let mut kafka = Self::stopped();
        kafka.start();
        kafka
    }

    /// Two running brokers, with ids 1 and 2, that both hold every partition. The first is also the controller. A
    /// broker that returns is soon given its partitions back.
    pub fn pair() -> [Self; 2] {
        let (mut first, mut second) = (Self::stopped(), Self::stopped());
        second.set("node.id", "2");
        second.set("process.roles", "broker");
        second.set("listeners", &format!("PLAINTEXT://{}", second.brokers()));
        second.set("controller.quorum.voters", &format!("1@127.0.0.1:{}", first.controller_port));
        for broker in [&mut first, &mut second] {
            broker.set("default.replication.factor", "2");
            broker.set("offsets.topic.replication.factor", "2");
            broker.set("leader.imbalance.check.interval.seconds", "1");
            broker.start();
        }
        [first, second]
    }

    /// Adds or overrides a broker setting, from the next start on.
    pub fn set(&mut self, name: &str, value: &str) {
        self.server.arguments.push(format!("{name}={value}").into());
    }

    /// The default value of `listeners`, for a test that adds its own to it.
    pub fn listeners(&self) -> String {
        format!("PLAINTEXT://{},CONTROLLER://127.0.0.1:{}", self.brokers(), self.controller_port)
    }

    pub fn brokers(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn start(&mut self) {
        self.server.start();
    }

    pub fn stop(&mut self) {
        self.server.end("TERM");
    }

    pub fn kill(&mut self) {
        self.server.end("KILL");
    }

    /// Stops, copies the data files, and starts again.
    pub fn back_up(&mut self) {
        self.server.back_up();
    }

    /// Stops, and starts again from the last backup.
    pub fn restore(&mut self) {
        self.server.restore();
    }
}

/// One `mongod`: standalone, unless its options say otherwise.
pub struct Mongod {
    pub port: u16,
    server: Server,
}

impl Mongod {
    pub fn running(options: &[&str]) -> Self {
        let port = free_port();
        let mut server = Server::new("mongod", port, "Waiting for connections");
        // Test commands allow fail points; without a quiesce period SIGTERM does not take 15 seconds.
        let ours =
            ["--setParameter=enableTestCommands=1", "--setParameter=shutdownTimeoutMillisForSignaledShutdown=100"];
        server.arguments.extend(ours.iter().chain(options).map(OsString::from));
        server.start();
        Self { port, server }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn start(&mut self) {
        self.server.start();
    }

    pub fn stop(&mut self) {
        self.server.end("TERM");
    }

    pub fn kill(&mut self) {
        self.server.end("KILL");
    }

    /// Stops, copies the data files, and starts again.
    pub fn back_up(&mut self) {
        self.server.back_up();
    }

    /// Stops, and starts again from the last backup.
    pub fn restore(&mut self) {
        self.server.restore();
    }
}

/// A replica set.
pub struct MongoSet {
    pub members: Vec<Mongod>,
    query: String,
}

impl MongoSet {
    pub fn running(members: usize) -> Self {
        Self::running_with(members, &[], "")
    }

    /// `options` go to each `mongod`; `query` is what a client then needs in its URL, such as `&tls=true`.
    pub fn running_with(members: usize, options: &[&str], query: &str) -> Self {
        let options = [&["--replSet", "test"], options].concat();
        let set = Self { members: (0..members).map(|_| Mongod::running(&options)).collect(), query: query.to_owned() };
        let members: Vec<_> =
            (0..).zip(&set.members).map(|(id, member)| doc! {"_id": id, "host": member.address()}).collect();
        let settings = doc! {"electionTimeoutMillis": 4000, "heartbeatIntervalMillis": 500};
        let initiate = doc! {"replSetInitiate": {"_id": "test", "members": members, "settings": settings}};
        set.direct(0).admin_command(initiate);
        set.primary();
        set
    }

    pub fn url(&self) -> String {
        let hosts: Vec<_> = self.members.iter().map(Mongod::address).collect();
        format!("mongodb://{}/?replicaSet=test{}", hosts.join(","), self.query)
    }

    /// A connection to one member's `admin` database.
    pub fn direct(&self, member: usize) -> Mongo {
        let url = format!("mongodb://{}/?directConnection=true{}", self.members[member].address(), self.query);
        Mongo::connect(&url, "admin")
    }

    /// Waits for a primary, and gives its index.
    pub fn primary(&self) -> usize {
        let running = (0..self.members.len()).filter(|member| self.members[*member].server.process.is_some());
        let connections: Vec<_> = running.map(|member| (member, self.direct(member))).collect();
        eventually_some("a primary is elected", || {
            let writable = |reply: Document| reply.get_bool("isWritablePrimary").unwrap_or(false);
            let primary = |mongo: &Mongo| block_on(mongo.database.run_command(doc! {"hello": 1})).is_ok_and(writable);
            connections.iter().find(|(_, mongo)| primary(mongo)).map(|(member, _)| *member)
        })
    }

    /// Makes the primary hand over to another member.
    pub fn step_down(&self) {
        let former = retry("the primary steps down", || {
            let primary = self.primary();
            let command = doc! {"replSetStepDown": 5, "secondaryCatchUpPeriodSecs": 4};
            block_on(self.direct(primary).database.run_command(command))
                .map(|_| primary)
                .map_err(|error| error.to_string())
        });
        eventually("the former primary has a successor", || {
            let elected = self.primary() != former;
            if !elected {
                // It won again, which a slow machine allows: ask once more.
                let _ = block_on(self.direct(former).database.run_command(doc! {"replSetStepDown": 11}));
            }
            elected
        });
    }
}

/// Two shards behind two routers. The shards are called `a` and `b`.
pub struct ShardedCluster {
    /// Their URLs.
    pub routers: [String; 2],
    _servers: ([Server; 2], [Mongod; 3]),
}

impl ShardedCluster {
    pub fn running() -> Self {
        let sets = [("config", "--configsvr"), ("a", "--shardsvr"), ("b", "--shardsvr")].map(|(name, role)| {
            let member = Mongod::running(&["--replSet", name, role]);
            let direct = Mongo::connect(&format!("mongodb://{}/?directConnection=true", member.address()), "admin");
            direct.admin_command(
                doc! {"replSetInitiate": {"_id": name, "members": [{"_id": 0, "host": member.address()}]}},
            );
            member
        });
        let ports = [free_port(), free_port()];
        let servers = ports.map(|port| {
            let mut router = Server::new("mongos", port, "Waiting for connections");
            router.arguments.push(format!("--configdb=config/{}", sets[0].address()).into());
            router.start();
            router
        });
        let routers = ports.map(|port| format!("mongodb://127.0.0.1:{port}/"));
        let admin = Mongo::connect(&routers[0], "admin");
        for (name, shard) in ["a", "b"].iter().zip(&sets[1..]) {
            retry("the shard is added", || {
                let add = doc! {"addShard": format!("{name}/{}", shard.address()), "name": name};
                block_on(admin.database.run_command(add)).map_err(|error| error.to_string())
            });
        }
        Self { routers, _servers: (servers, sets) }
    }
}
