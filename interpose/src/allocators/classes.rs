//! C++ classes whose virtual functions we stand in for.

use super::loaded::{PinnedModule, SymbolTable};
use once_cell::race::OnceBox;
use std::ops::Range;

/// Allocators have few virtual functions.
const TABLE_BYTES: Range<usize> = 32..1024;

static HOOKED: [OnceBox<AllocatorClass>; 32] = [const { OnceBox::new() }; 32];

/// One class's table of virtual functions, as it was before we changed it.
pub struct AllocatorClass {
    pub framework: &'static str,
    table: Range<usize>,
    /// In the order of [`ClassShape::methods`]; 0 for one that the class lacks.
    pub methods: Vec<usize>,
}

/// What a class must look like. Mangled names spell out the parameters.
pub struct ClassShape {
    pub is_table: fn(&str) -> bool,
    /// How the names of the functions end. The first two must be there.
    pub methods: &'static [&'static str],
    /// What takes the place of those two.
    pub allocate: usize,
    pub deallocate: usize,
}

impl AllocatorClass {
    /// # Safety
    /// `object` must be the `this` that one of a [`ClassShape`]'s hooks was called with.
    pub unsafe fn of(object: usize) -> &'static Self {
        // SAFETY: an object with virtual functions begins with a pointer into its class's table.
        let pointer = unsafe { *(object as *const usize) };
        let mut hooked = HOOKED.iter().map_while(OnceBox::get);
        hooked.find(|it| it.table.contains(&pointer)).expect("only a listed table leads to a hook")
    }
}

impl ClassShape {
    /// Hooks each class of this shape in the module, and leaves any other alone.
    ///
    /// # Safety
    /// The hooks must have the signatures that the first two names spell out.
    pub unsafe fn hook(&self, module: &PinnedModule, framework: &'static str) {
        let data = module.data();
        let could_be_table = |place: &Range<usize>| {
            TABLE_BYTES.contains(&place.len()) && data.iter().any(|it| it.contains(&place.start))
        };
        for symbols in [SymbolTable::Exported, SymbolTable::Full] {
            let is_table =
                |(name, _): &(&str, _)| name.starts_with("_ZTV") && (self.is_table)(name);
            let tables: Vec<_> = module.symbols(symbols, could_be_table).filter(is_table).collect();
            for (_, table) in &tables {
                // SAFETY: promised by the caller.
                unsafe { self.hook_table(module, symbols, table.clone(), framework) };
            }
            if !tables.is_empty() {
                return;
            }
        }
    }

    unsafe fn hook_table(
        &self,
        module: &PinnedModule,
        symbols: SymbolTable,
        table: Range<usize>,
        framework: &'static str,
    ) -> Option<()> {
        let slots = table.clone().step_by(size_of::<usize>());
        let slots: Vec<_> = slots.filter_map(|at| Some((module.pointer_at(at)?, at))).collect();
        let slot_of = |function| slots.iter().find(|it| it.0 == function).map(|it| it.1);
        let named: Vec<_> = module.symbols(symbols, |it| slot_of(it.start).is_some()).collect();
        let find = |end| named.iter().find(|it| it.0.ends_with(end)).map_or(0, |it| it.1.start);
        let methods: Vec<usize> = self.methods.iter().map(find).collect();
        let required = |index: usize| slot_of(Some(methods[index]).filter(|&it| it != 0)?);
        let (allocate, deallocate) = (required(0)?, required(1)?);

        let mut class = Box::new(AllocatorClass { framework, table, methods });
        for place in &HOOKED {
            let Err(refused) = place.set(class) else {
                // SAFETY: promised by the caller. Frees come first, so no block is seen without its free.
                let done = unsafe {
                    module.redirect(deallocate, self.deallocate)
                        && module.redirect(allocate, self.allocate)
                };
                return done.then_some(());
            };
            class = refused;
        }
        None
    }
}
