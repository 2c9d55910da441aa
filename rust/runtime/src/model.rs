//! A program bound to its data and callbacks.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};

use storm_ir::layout::ModelLayout;
use storm_ir::lower::PlanBuilder;
use storm_ir::lower::tasks::Task;
use storm_ir::plan::{Operand, Plan};
use storm_ir::program::{FieldShape, Program};
use storm_numerics::error::{Result, require};
use storm_numerics::prox::Prox;

use crate::cache::Caches;
use crate::callback::Callback;
use crate::data::{Field, Table};

/// A validated program with its data. It is immutable, because machine code relies on the
/// validation: it dereferences to [`ModelData`], and from there to [`ModelLayout`].
pub struct Model {
    data: ModelData,
    /// Unique in the process. It binds plans and machine code to this model.
    pub(crate) id: usize,
    pub(crate) callbacks: Vec<Box<dyn Callback>>,
    pub(crate) caches: Caches,
}

pub struct ModelData {
    layout: ModelLayout,
    pub tables: Vec<Table>,
    pub fields: Vec<Field>,
    pub simd: fearless_simd::Level,
}

/// A plan that was lowered from a validated program, and that only its model executes. It never
/// writes to the constants, and a pass writes to the state only if it says so.
pub struct ValidatedPlan {
    plan: Plan,
    pub(crate) model_id: usize,
}

macro_rules! impl_deref {
    ($($owner:ident.$field:ident: $target:ty),*) => {$(
        impl Deref for $owner {
            type Target = $target;

            #[inline(always)]
            fn deref(&self) -> &$target {
                &self.$field
            }
        }
    )*};
}
impl_deref!(Model.data: ModelData, ModelData.layout: ModelLayout, ValidatedPlan.plan: Plan);

impl Model {
    pub fn new(
        program: Program,
        mut tables: Vec<Table>,
        fields: Vec<Field>,
        callbacks: Vec<Box<dyn Callback>>,
        prox: Prox,
        simd: fearless_simd::Level,
    ) -> Result<Self> {
        static NEXT_MODEL_ID: AtomicUsize = AtomicUsize::new(0);
        program.validate(tables.len())?;
        require(
            prox.len() == program.dimension(),
            "the total size of the domains differs from the program's dimension",
        )?;
        require(
            fields.len() == program.fields.len(),
            "the field count differs from the program's",
        )?;
        require(
            callbacks.len() == program.callbacks.len(),
            "the callback count differs from the program's",
        )?;
        for (field, &FieldShape { dataset, width, cardinality }) in
            fields.iter().zip(&program.fields)
        {
            require(
                (field.width, field.cardinality) == (width, cardinality),
                "a field's width or cardinality differs from the program's",
            )?;
            field.validate(tables[dataset].row_count())?;
        }
        tables.iter_mut().for_each(|table| table.simd = simd);
        let row_counts = tables.iter().map(Table::row_count).collect();
        let field_layouts = fields.iter().map(Field::layout).collect();
        let group_fractions: Vec<&[f64]> =
            fields.iter().map(|field| &field.group_fractions[..]).collect();
        let layout = ModelLayout::new(program, prox, row_counts, field_layouts, &group_fractions)?;
        let (data, id) = (
            ModelData { layout, tables, fields, simd },
            NEXT_MODEL_ID.fetch_add(1, Ordering::Relaxed),
        );
        Ok(Self { data, id, callbacks, caches: Caches::default() })
    }

    pub(crate) fn build_plan(&self, task: Task) -> Result<ValidatedPlan> {
        Ok(ValidatedPlan { plan: task.build_plan(self)?, model_id: self.id })
    }

    /// Builds a plan that evaluates one `instruction` of `level` into the returned operand.
    pub fn build_value_plan(
        &self,
        level: usize,
        instruction: usize,
    ) -> Result<(ValidatedPlan, Operand)> {
        let mut builder = PlanBuilder::new(self, Some(level), false);
        let operand = builder.lower_assignments(&[instruction])?[0];
        Ok((ValidatedPlan { plan: builder.finish(), model_id: self.id }, operand))
    }
}
