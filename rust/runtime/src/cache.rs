//! Caches the plans and the machine code of a model.
//!
//! A model has one instruction set, so the keys omit it.

use std::sync::Arc;

use once_cell::race::OnceBox;
use storm_codegen::RowOrder;
use storm_ir::lower::tasks::Task;
use storm_ir::plan::Pass;
use storm_numerics::error::Result;

use crate::executable::{CompiledChunk, CompiledStep};
use crate::model::{Model, ValidatedPlan};

/// The tasks of a step, and its batch size if that is fixed.
type StepKey = (Vec<Task>, Option<usize>);

#[derive(Default)]
pub(crate) struct Caches {
    plans: Cache<Task, Arc<ValidatedPlan>>,
    steps: Cache<StepKey, Option<Arc<CompiledStep>>>,
    /// Keyed by the id of the pass and the row order.
    chunks: Cache<(usize, RowOrder), Option<Arc<CompiledChunk>>>,
}

/// An append-only list. It has no lock, because a child of `fork` would inherit a lock that another
/// thread holds, and wait for it forever.
struct Cache<K, V>(OnceBox<Entry<K, V>>);

struct Entry<K, V> {
    key: K,
    value: V,
    next: Cache<K, V>,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(OnceBox::new())
    }
}

impl<K: Eq, V: Clone> Cache<K, V> {
    fn get(&self, key: &K) -> Option<V> {
        let mut entries = std::iter::successors(self.0.get(), |entry| entry.next.0.get());
        entries.find(|entry| entry.key == *key).map(|entry| entry.value.clone())
    }

    /// Returns the cached value, which differs from `value` if another thread inserted first.
    fn get_or_insert(&self, key: K, value: V) -> V {
        let (mut link, mut entry) = (self, Box::new(Entry { key, value, next: Self::default() }));
        loop {
            let result = link.0.set(entry);
            let stored = link.0.get().expect("this thread or another has set the link");
            match result {
                Err(rejected) if rejected.key != stored.key => {
                    (link, entry) = (&stored.next, rejected)
                }
                _ => return stored.value.clone(),
            }
        }
    }

    fn get_or_insert_with(&self, key: K, build: impl FnOnce() -> V) -> V {
        self.get(&key).unwrap_or_else(|| self.get_or_insert(key, build()))
    }
}

impl Model {
    /// The plan of `task`, lowered on first use.
    pub fn get_plan(&self, task: Task) -> Result<Arc<ValidatedPlan>> {
        match self.caches.plans.get(&task) {
            Some(plan) => Ok(plan),
            None => Ok(self.caches.plans.get_or_insert(task, Arc::new(self.build_plan(task)?))),
        }
    }

    /// `tasks` as one machine-code function, or `None` if they cannot be compiled on this system.
    pub fn get_compiled_step(
        &self,
        tasks: &[Task],
        batch_size: Option<usize>,
    ) -> Option<Arc<CompiledStep>> {
        let compile = || CompiledStep::new(self, tasks, batch_size).map(Arc::new);
        self.caches.steps.get_or_insert_with((tasks.to_vec(), batch_size), compile)
    }

    pub(crate) fn get_compiled_chunk(
        &self,
        pass: &Pass,
        order: RowOrder,
    ) -> Option<Arc<CompiledChunk>> {
        let compile = || CompiledChunk::new(self, pass, order).map(Arc::new);
        self.caches.chunks.get_or_insert_with((pass.id, order), compile)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn concurrent_insertions_agree_on_first_value() {
        let cache = Cache::default();
        let insert_all = |value| (0..200).map(|key| cache.get_or_insert(key, value)).collect();
        let [first, second]: [Vec<u8>; 2] = std::thread::scope(|scope| {
            [1, 2]
                .map(|value| scope.spawn(move || insert_all(value)))
                .map(|job| job.join().unwrap())
        });
        assert_eq!(first, second);
        assert_eq!((cache.get(&199), cache.get(&200)), (Some(first[199]), None));
    }
}
