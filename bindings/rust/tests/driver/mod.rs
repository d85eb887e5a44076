//! Just enough of CUDA's driver. It is loaded at run time, so that the tests link anywhere.

use deltakern::{sys, Element, Tensor, TensorMut};
use std::ffi::{c_void, CString};
use std::{marker::PhantomData, mem, os::raw::c_char, ptr};

extern "C" {
    fn dlopen(name: *const c_char, flags: i32) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

type Pointer = *mut c_void;

/// The status of a driver function, or -1 if there is no driver.
macro_rules! call {
    ($name:literal $(, $value:expr => $type:ty)*) => {{
        let (file, name) = (CString::new("libcuda.so.1").unwrap(), CString::new($name).unwrap());
        // SAFETY: the types are those of cuda.h.
        unsafe {
            let library = dlopen(file.as_ptr(), 1);
            if library.is_null() {
                -1
            } else {
                let symbol = dlsym(library, name.as_ptr());
                assert!(!symbol.is_null(), "the driver has no {}", $name);
                mem::transmute::<Pointer, extern "C" fn($($type),*) -> i32>(symbol)($($value),*)
            }
        }
    }};
}

/// Makes device 0 current on this thread, and returns a stream that copies are ordered with.
pub fn open() -> Pointer {
    let (mut context, mut stream) = (ptr::null_mut(), ptr::null_mut());
    assert_eq!(call!("cuInit", 0 => u32), 0);
    assert_eq!(call!("cuDevicePrimaryCtxRetain", &mut context => *mut Pointer, 0 => i32), 0);
    assert_eq!(call!("cuCtxSetCurrent", context => Pointer), 0);
    assert_eq!(call!("cuStreamCreate", &mut stream => *mut Pointer, 0 => u32), 0);
    stream
}

/// A dense tensor in device memory.
pub struct Buffer<T> {
    raw: sys::dk_tensor,
    count: usize,
    element: PhantomData<T>,
}

impl<T: Element + Default> Buffer<T> {
    pub fn new(values: &[T], shape: &[usize]) -> Self {
        let device = sys::dk_device { r#type: sys::DK_DEVICE_CUDA, index: 0 };
        let mut raw = sys::dk_tensor { device, dtype: T::DTYPE, ..Default::default() };
        raw.ndim = shape.len() as i32;
        let mut count = 1;
        for (axis, &size) in shape.iter().enumerate().rev() {
            (raw.shape[axis], raw.strides[axis]) = (size as i64, count as i64);
            count *= size;
        }
        assert_eq!(count, values.len());
        let (bytes, from) = (mem::size_of_val(values), values.as_ptr());
        assert_eq!(call!("cuMemAlloc_v2", &mut raw.data => *mut Pointer, bytes => usize), 0);
        assert_eq!(
            call!("cuMemcpyHtoD_v2", raw.data => Pointer, from => *const T, bytes => usize),
            0
        );
        Self { raw, count, element: PhantomData }
    }

    pub fn zeros(shape: &[usize]) -> Self {
        Self::new(&vec![T::default(); shape.iter().product()], shape)
    }

    pub fn address(&self) -> *mut T {
        self.raw.data.cast()
    }

    pub fn view(&self) -> Tensor<'_> {
        // SAFETY: here and below, the buffer owns the memory, and waits for all work when dropped.
        unsafe { Tensor::from_raw(self.raw) }
    }

    pub fn view_mut(&mut self) -> TensorMut<'_> {
        unsafe { TensorMut::from_raw(self.raw) }
    }

    pub fn read(&self) -> Vec<T> {
        let mut values = vec![T::default(); self.count];
        let (bytes, to, from) = (mem::size_of_val(&values[..]), values.as_mut_ptr(), self.raw.data);
        assert_eq!(call!("cuMemcpyDtoH_v2", to => *mut T, from => Pointer, bytes => usize), 0);
        values
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        call!("cuCtxSynchronize");
        call!("cuMemFree_v2", self.raw.data => Pointer);
    }
}
