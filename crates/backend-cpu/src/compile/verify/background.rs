//! Nothing disturbs a collective while it runs in the background.
//!
//! Its await has the same views, so the check of liveness finds any other slot that takes their
//! memory in between. What is left is that no task uses the slots themselves.

use std::collections::VecDeque;

use super::{Checked, require};
use crate::plan::{Kernel, Plan, Task};
use crate::view::View;

pub(super) fn check(plan: &Plan) -> Checked {
    let mut running: VecDeque<&Task> = VecDeque::new();
    for (index, task) in plan.tasks.iter().enumerate() {
        if matches!(task.kernel, Kernel::Await) {
            let matches = running.pop_front().is_some_and(|oldest| oldest.views().eq(task.views()));
            require!(matches, "task {index} does not await the oldest collective");
            continue;
        }
        let share_slot =
            |a: &[View], b: &[View]| a.iter().any(|a| b.iter().any(|b| a.slot == b.slot));
        for collective in &running {
            let disturbs = share_slot(&task.reads, &collective.writes)
                || share_slot(&task.writes, &collective.writes)
                || share_slot(&task.writes, &collective.reads);
            require!(!disturbs, "task {index} uses a slot of a collective in the background");
        }
        if task.is_in_background() {
            running.push_back(task);
        }
    }
    require!(running.is_empty(), "a collective is never awaited");
    Ok(())
}
