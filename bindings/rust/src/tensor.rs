//! Views that borrow their memory.

use crate::{sys, Error, ErrorKind, Result};
use std::{marker::PhantomData, ptr};

/// The bits of a bfloat16.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// The bits of an IEEE half.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct F16(pub u16);

/// A type that a tensor can hold.
///
/// # Safety
/// It must have the size and the values of `DTYPE`.
pub unsafe trait Element: Copy {
    const DTYPE: i32;
}

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => {
        $(unsafe impl Element for $type { const DTYPE: i32 = sys::$dtype; })*
    };
}
elements!(f32 = DK_FLOAT32, f64 = DK_FLOAT64, Bf16 = DK_BFLOAT16, F16 = DK_FLOAT16);
elements!(i32 = DK_INT32, i64 = DK_INT64, u32 = DK_UINT32, bool = DK_BOOL);

/// Where a layer and its states live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    #[default]
    Cpu,
    Cuda(i32),
}

impl Device {
    pub(crate) fn raw(self) -> sys::dk_device {
        match self {
            Self::Cpu => sys::dk_device { r#type: sys::DK_DEVICE_CPU, index: 0 },
            Self::Cuda(index) => sys::dk_device { r#type: sys::DK_DEVICE_CUDA, index },
        }
    }
}

/// A view that a call reads.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a>(pub(crate) sys::dk_tensor, PhantomData<&'a [u8]>);

/// A view that a call writes.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) sys::dk_tensor, PhantomData<&'a mut [u8]>);

impl<'a> Tensor<'a> {
    /// A row-major view of the whole slice.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Ok(Self(dense(data.as_ptr(), data.len(), shape)?, PhantomData))
    }

    /// A view with strides, in elements, such as some columns of a fused projection.
    pub fn strided<T: Element>(data: &'a [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        Ok(Self(strided(data.as_ptr(), data.len(), shape, strides)?, PhantomData))
    }

    /// Any view, on any device.
    ///
    /// # Safety
    /// Its elements must stay valid and unchanged for `'a`, and until the work that reads them is
    /// done. Device memory needs a [`Context::cuda`](crate::Context::cuda).
    pub unsafe fn from_raw(raw: sys::dk_tensor) -> Self {
        Self(raw, PhantomData)
    }
}

impl<'a> TensorMut<'a> {
    /// A row-major view of the whole slice.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Ok(Self(dense(data.as_mut_ptr(), data.len(), shape)?, PhantomData))
    }

    /// Any view, on any device.
    ///
    /// # Safety
    /// As for [`Tensor::from_raw`], and nothing else may read the elements meanwhile.
    pub unsafe fn from_raw(raw: sys::dk_tensor) -> Self {
        Self(raw, PhantomData)
    }
}

fn dense<T: Element>(data: *const T, length: usize, shape: &[usize]) -> Result<sys::dk_tensor> {
    let mut strides = [0; sys::DK_MAX_DIMS];
    let strides = &mut strides[..shape.len().min(sys::DK_MAX_DIMS)];
    let mut count = 1usize;
    for (stride, &size) in strides.iter_mut().zip(shape).rev() {
        *stride = count;
        count = count.saturating_mul(size);
    }
    if count != length && strides.len() == shape.len() {
        let message = format!("shape {shape:?}: expected {count} elements, got {length}");
        return Err(Error::new(ErrorKind::Shape, message));
    }
    strided(data, length, shape, strides)
}

fn strided<T: Element>(
    data: *const T,
    length: usize,
    shape: &[usize],
    strides: &[usize],
) -> Result<sys::dk_tensor> {
    let refuse = |why: &str| Error::new(ErrorKind::Shape, format!("shape {shape:?}: {why}"));
    if shape.len() > sys::DK_MAX_DIMS {
        return Err(refuse("too many axes"));
    }
    if shape.len() != strides.len() {
        return Err(refuse("expected one stride for each axis"));
    }
    let mut raw = sys::dk_tensor {
        data: data as *mut _,
        dtype: T::DTYPE,
        ndim: shape.len() as i32,
        ..Default::default()
    };
    let mut last = 0usize;
    for (axis, (&size, &stride)) in shape.iter().zip(strides).enumerate() {
        raw.shape[axis] = size.try_into().map_err(|_| refuse("a size is too large"))?;
        raw.strides[axis] = stride.try_into().map_err(|_| refuse("a stride is too large"))?;
        last = last.saturating_add(size.saturating_sub(1).saturating_mul(stride));
    }
    if last >= length && !shape.contains(&0) {
        return Err(refuse(&format!("strides {strides:?} reach past {length} elements")));
    }
    Ok(raw)
}

/// C's form of an optional argument.
pub(crate) fn pointer<T>(value: Option<&T>) -> *const T {
    value.map_or(ptr::null(), |value| value)
}

pub(crate) fn input(tensor: &Option<Tensor>) -> *const sys::dk_tensor {
    pointer(tensor.as_ref().map(|tensor| &tensor.0))
}
