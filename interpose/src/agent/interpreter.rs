//! The few functions of CPython's C interface that the agent needs, found at run time.

use crate::loader::{self, Address};
use once_cell::race::OnceBox;
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::transmute;
use std::ptr::{NonNull, null, null_mut};

/// `Py_file_input`.
const STATEMENTS: c_int = 257;

// Where every version keeps an object's class, and a class its flags and its visitor, in words.
const CLASS: usize = 1;
const FLAGS: usize = 21;
const TRAVERSE: usize = 23;
const HAS_REFERENTS: usize = 1 << 14;
const MAKES_CLASSES: usize = 1 << 31;

/// Runs with the interpreter's lock. -1 raises the exception that is set in the program.
pub type PendingCall = extern "C" fn(Address) -> c_int;

/// Where a pending call runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PythonThread {
    Main,
    /// Whichever comes first, from Python 3.12. Before that, the main one.
    Any,
}

macro_rules! functions {
    ($($field:ident = $symbol:literal: $type:ty,)*) => {
        pub struct CPython {
            $($field: $type,)*
            /// From 3.12. The public function only ever runs its call on the main thread.
            add_for_any_thread:
                Option<unsafe extern "C" fn(Address, PendingCall, Address, c_int) -> c_int>,
        }

        impl CPython {
            fn find() -> Option<Self> {
                // SAFETY: each address is null, or the function of that name, with this signature.
                unsafe {
                    Some(Self {
                        $($field: transmute::<Address, Option<$type>>(loader::global($symbol))?,)*
                        add_for_any_thread: None,
                    })
                }
            }
        }
    };
}

functions! {
    version = c"Py_GetVersion": extern "C" fn() -> *const c_char,
    is_initialized = c"Py_IsInitialized": extern "C" fn() -> c_int,
    holds_lock = c"PyGILState_Check": extern "C" fn() -> c_int,
    main_interpreter = c"PyInterpreterState_Main": extern "C" fn() -> Address,
    add_pending_call = c"Py_AddPendingCall": extern "C" fn(PendingCall, Address) -> c_int,
    compile = c"Py_CompileString": unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> Address,
    evaluate = c"PyEval_EvalCode": unsafe extern "C" fn(Address, Address, Address) -> Address,
    execute_as_module = c"PyImport_ExecCodeModule": unsafe extern "C" fn(*const c_char, Address) -> Address,
    modules = c"PyImport_GetModuleDict": unsafe extern "C" fn() -> Address,
    builtins = c"PyEval_GetBuiltins": unsafe extern "C" fn() -> Address,
    dictionary_item = c"PyDict_GetItemString": unsafe extern "C" fn(Address, *const c_char) -> Address,
    build = c"Py_BuildValue": unsafe extern "C" fn(*const c_char, ...) -> Address,
    call_method = c"PyObject_CallMethod": unsafe extern "C" fn(Address, *const c_char, *const c_char, ...) -> Address,
    is_true = c"PyObject_IsTrue": unsafe extern "C" fn(Address) -> c_int,
    utf8 = c"PyUnicode_AsUTF8": unsafe extern "C" fn(Address) -> *const c_char,
    list_length = c"PyList_Size": unsafe extern "C" fn(Address) -> isize,
    list_item = c"PyList_GetItem": unsafe extern "C" fn(Address, isize) -> Address,
    list_append = c"PyList_Append": unsafe extern "C" fn(Address, Address) -> c_int,
    release = c"Py_DecRef": unsafe extern "C" fn(Address),
    fetch_error = c"PyErr_Fetch": unsafe extern "C" fn(*mut Address, *mut Address, *mut Address),
    restore_error = c"PyErr_Restore": unsafe extern "C" fn(Address, Address, Address),
    clear_error = c"PyErr_Clear": unsafe extern "C" fn(),
    error_matches = c"PyErr_ExceptionMatches": unsafe extern "C" fn(Address) -> c_int,
    exception_class = c"PyExc_Exception": &'static usize,
}

impl CPython {
    /// The interpreter, if this process has a standard build of CPython 3.9 or later.
    pub fn linked() -> Option<&'static Self> {
        static FOUND: OnceBox<CPython> = OnceBox::new();
        FOUND.get_or_try_init(|| Self::find().and_then(Self::checked).ok_or(())).ok()
    }

    pub fn running() -> Option<&'static Self> {
        Self::linked().filter(|python| (python.is_initialized)() != 0)
    }

    fn checked(mut self) -> Option<Box<Self>> {
        // SAFETY: it gives a C string, at any time.
        let version = unsafe { CStr::from_ptr((self.version)()) }.to_str().ok()?;
        let minor: u32 = version.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
        if (12..=15).contains(&minor) {
            let found = loader::global(c"_PyEval_AddPendingCall");
            #[allow(clippy::missing_transmute_annotations)]
            // SAFETY: it is null, or has this signature in these versions.
            let function = unsafe { transmute(found) };
            self.add_for_any_thread = function;
        }
        // Objects are laid out differently without the lock, and with reference tracing.
        let marks = [c"_Py_DecRefShared", c"PyModule_Create2TraceRefs"];
        let is_standard = marks.into_iter().all(|mark| loader::global(mark).is_null());
        (minor >= 9 && is_standard).then(|| Box::new(self))
    }

    /// Has `call` run between two of the program's instructions. It never waits for that.
    pub fn call_soon(&self, call: PendingCall, argument: Address, thread: PythonThread) -> bool {
        let status = match self.add_for_any_thread.filter(|_| thread == PythonThread::Any) {
            // SAFETY: the interpreter is running, and the function needs no lock.
            Some(add) => unsafe { add((self.main_interpreter)(), call, argument, 0) },
            None => (self.add_pending_call)(call, argument),
        };
        status == 0
    }

    /// `None` unless this thread holds the interpreter's lock.
    pub fn locked(&'static self) -> Option<Locked> {
        ((self.holds_lock)() != 0).then_some(Locked(self, std::marker::PhantomData))
    }
}

/// The interpreter, on the thread that holds its lock. A method that gives `None` has set an
/// exception.
#[derive(Clone, Copy)]
pub struct Locked(&'static CPython, std::marker::PhantomData<Address>);

/// An owned reference.
pub struct Object(Locked, NonNull<std::ffi::c_void>);

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: we own this reference, and hold the lock.
        unsafe { (self.0.0.release)(self.address()) }
    }
}

impl Object {
    pub fn address(&self) -> Address {
        self.1.as_ptr()
    }

    /// Its text, if it is a string that is not empty, and nothing if it is `None`.
    pub fn text(&self) -> Option<String> {
        let python = self.0.0;
        // SAFETY: the object is alive, and its bytes are a C string for as long.
        unsafe {
            let bytes =
                ((python.is_true)(self.address()) == 1).then(|| (python.utf8)(self.address()));
            Some(CStr::from_ptr(bytes.filter(|it| !it.is_null())?).to_string_lossy().into_owned())
        }
    }
}

impl Locked {
    fn own(self, address: Address) -> Option<Object> {
        NonNull::new(address).map(|address| Object(self, address))
    }

    fn compile(self, source: &CStr, file: &CStr) -> Option<Object> {
        // SAFETY: both are C strings, and we hold the lock.
        self.own(unsafe { (self.0.compile)(source.as_ptr(), file.as_ptr(), STATEMENTS) })
    }

    /// Runs source in a namespace of its own.
    pub fn execute(self, source: &CStr, file: &CStr) -> Option<Object> {
        let code = self.compile(source, file)?;
        // SAFETY: the arguments match the format, the objects are alive, and we hold the lock.
        unsafe {
            let (key, builtins) = (c"__builtins__".as_ptr(), (self.0.builtins)());
            let names = self.own((self.0.build)(c"{sO}".as_ptr(), key, builtins))?;
            self.own((self.0.evaluate)(code.address(), names.address(), names.address()))
        }
    }

    pub fn import(self, name: &CStr, source: &CStr, file: &CStr) -> Option<Object> {
        let code = self.compile(source, file)?;
        // SAFETY: the name is a C string, the code is alive, and we hold the lock.
        self.own(unsafe { (self.0.execute_as_module)(name.as_ptr(), code.address()) })
    }

    /// Calls a module's function with one text.
    ///
    /// # Safety
    /// `module` must be alive.
    pub unsafe fn call(self, module: Address, function: &CStr, text: String) -> Option<Object> {
        let text = CString::new(text).unwrap_or_default();
        // SAFETY: the argument matches the format, and we hold the lock.
        self.own(unsafe {
            (self.0.call_method)(module, function.as_ptr(), c"s".as_ptr(), text.as_ptr())
        })
    }

    /// Runs `work` with `torch.compile` held off on this thread, or it would take our frames for
    /// the program's and compile them.
    pub fn without_compiler<T>(self, work: impl FnOnce() -> T) -> T {
        let python = self.0;
        let (name, method) = (c"torch._C._dynamo.eval_frame".as_ptr(), c"set_eval_frame".as_ptr());
        // SAFETY: the arguments match the formats, a native module is never freed, the exception
        // is put back as it was taken, and we hold the lock.
        unsafe {
            let module = (python.dictionary_item)((python.modules)(), name);
            if module.is_null() {
                return work();
            }
            let before =
                self.own((python.call_method)(module, method, c"z".as_ptr(), null::<u8>()));
            self.clear_error();
            let result = work();
            if let Some(before) = before {
                let [mut class, mut value, mut traceback] = [null_mut(); 3];
                (python.fetch_error)(&mut class, &mut value, &mut traceback);
                self.own((python.call_method)(module, method, c"(O)".as_ptr(), before.address()));
                (python.restore_error)(class, value, traceback);
            }
            result
        }
    }

    fn clear_error(self) {
        // SAFETY: we hold the lock.
        unsafe { (self.0.clear_error)() }
    }

    /// Drops the exception that is set, unless it is one such as `KeyboardInterrupt`, which is
    /// meant for the program. Returns whether it did.
    pub fn drop_own_error(self) -> bool {
        // SAFETY: the class is a static object, and we hold the lock.
        let is_ours = unsafe { (self.0.error_matches)(*self.0.exception_class as Address) != 0 };
        if is_ours {
            self.clear_error();
        }
        is_ours
    }
}

/// Each of these needs objects that are alive, and lists where it says so.
#[allow(clippy::missing_safety_doc)]
impl Locked {
    pub unsafe fn items(self, list: Address) -> Vec<Address> {
        // SAFETY: it is a list, and we hold the lock.
        unsafe { (0..(self.0.list_length)(list)).map(|at| (self.0.list_item)(list, at)).collect() }
    }

    pub unsafe fn append(self, list: Address, item: Address) {
        // SAFETY: it is a list, the item is alive, and we hold the lock.
        unsafe { (self.0.list_append)(list, item) };
    }

    unsafe fn word_of_class(object: Address, word: usize) -> usize {
        // SAFETY: every object has a class, and every class has these words.
        unsafe { *(*object.cast::<*const usize>().add(CLASS)).add(word) }
    }

    pub unsafe fn is_class(self, object: Address) -> bool {
        // SAFETY: the object is alive.
        unsafe { Self::word_of_class(object, FLAGS) & MAKES_CLASSES != 0 }
    }

    pub unsafe fn can_hold(self, object: Address) -> bool {
        // SAFETY: the object is alive.
        unsafe { Self::word_of_class(object, FLAGS) & HAS_REFERENTS != 0 }
    }

    /// Goes over what a tracked object refers to, as the cycle collector does, until `visit`
    /// gives false. Returns whether it came to the end.
    pub unsafe fn visit_referents<F: FnMut(Address) -> bool>(
        self,
        object: Address,
        visit: &mut F,
    ) -> bool {
        type Visitor<F> = unsafe extern "C" fn(Address, *mut F) -> c_int;
        type Traverse<F> = unsafe extern "C" fn(Address, Visitor<F>, *mut F) -> c_int;
        unsafe extern "C" fn each<F: FnMut(Address) -> bool>(
            held: Address,
            visit: *mut F,
        ) -> c_int {
            // SAFETY: it is the closure from below, which nothing else uses meanwhile.
            c_int::from(!unsafe { (*visit)(held) })
        }
        // SAFETY: the word is null or the class's `tp_traverse`, and we hold the lock.
        unsafe {
            let traverse =
                transmute::<usize, Option<Traverse<F>>>(Self::word_of_class(object, TRAVERSE));
            traverse.is_none_or(|traverse| traverse(object, each::<F>, visit) == 0)
        }
    }
}
