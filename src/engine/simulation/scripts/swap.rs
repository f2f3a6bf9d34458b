//! Replicas that die or freeze between a swap's commit and its rename.

use super::setting;
use crate::engine::simulation::run::RunOptions;
use crate::engine::simulation::second_day::swapping;
use crate::engine::simulation::world::World;

impl World {
    fn deploy_fields(&self, fields: &[&str]) {
        let mut state = self.state();
        let mut spec = state.pipeline().spec.clone();
        spec.views[0].fields = Some(fields.iter().map(|field| (*field).to_owned()).collect());
        state.adapt = swapping;
        state.deploy(spec);
    }

    fn start_current(&self) -> usize {
        let pipeline = self.state().pipeline();
        self.start_replica(pipeline)
    }
}

/// One replica is killed just before the rename, and another freezes there. The second wakes up when a third has done
/// the rename and begun the next swap, whose collection has the same name and is still empty.
pub async fn a_rename_is_late(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.deploy_fields(&["a"]);
    world.start_current();
    world.until(|state| state.swaps == 1).await;
    let [killed, frozen] = [(); 2].map(|()| world.start_current());
    for id in [killed, frozen] {
        world.state().set_trap(id, "rename_collection", false);
    }
    world.until(|state| [killed, frozen].iter().all(|id| state.processes[*id].trap.is_none())).await;
    world.state().processes[killed].alive = false;
    let staged = world.state().store.identity("_viewkeeper_next.v0");
    assert!(staged.is_some() && world.state().store.identity("v0") != staged);

    world.deploy_fields(&["b"]);
    let next = world.start_current();
    world.until(|state| state.store.identity("_viewkeeper_next.v0").is_some_and(|now| Some(now) != staged)).await;
    world.state().processes[next].alive = false;
    world.ticks(80).await;
    assert_eq!(world.state().store.identity("v0"), staged);
    world.run_until_caught_up(1).await;
    world
}
