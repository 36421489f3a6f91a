//! Declares a struct once, for Rust and for the kernels' C++, so that the two cannot disagree.

use crate::driver::Pointer;

/// A type that a kernel can be given.
pub trait DeviceType: Copy {
    fn c_name() -> String;
}

/// All that one kernel is given.
pub trait Arguments: DeviceType {
    const KERNEL: &str;
}

/// Sixteen bytes, which is what a thread copies at once.
pub type Quad = [u32; 4];

impl<T: DeviceType> DeviceType for Pointer<T> {
    fn c_name() -> String {
        T::c_name() + "*"
    }
}

macro_rules! built_in {
    ($($rust:ty => $c:literal),+) => {$(
        impl DeviceType for $rust {
            fn c_name() -> String {
                $c.into()
            }
        }
    )+};
}

built_in!(bool => "bool", u8 => "char", i32 => "int", u32 => "unsigned", u64 => "u64", f32 => "float");

// C++ aligns these more strictly, so they are only ever pointed to.
built_in!([u32; 2] => "uint2", [u32; 4] => "uint4", [f32; 2] => "float2", [f32; 4] => "float4");

/// Defines the constants and the structs, and `declarations()`, which is their C++. `for` names a struct's kernel.
macro_rules! declare {
    (
        $($(#[$constant_meta:meta])* const $constant:ident = $value:expr;)*
        ---
        $(
            $(#[$meta:meta])*
            struct $name:ident $(for $kernel:ident)? { $($(#[$field_meta:meta])* $field:ident: $type:ty,)+ }
        )+
    ) => {
        $($(#[$constant_meta])* pub const $constant: usize = $value;)*
        $(
            $(#[$meta])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $($(#[$field_meta])* pub $field: $type,)+ }

            impl DeviceType for $name {
                fn c_name() -> String {
                    stringify!($name).into()
                }
            }

            $(impl Arguments for $name {
                const KERNEL: &str = stringify!($kernel);
            })?
        )+

        pub(super) fn declarations() -> String {
            let mut text = String::new();
            $(text += &format!("constexpr int {} = {};\n", stringify!($constant), $constant);)*
            $(
                let fields = [$(format!("{} {};", <$type>::c_name(), stringify!($field))),+].join(" ");
                let (name, bytes) = (stringify!($name), size_of::<$name>());
                text += &format!("struct {name} {{ {fields} }};\nstatic_assert(sizeof({name}) == {bytes});\n");
            )+
            text
        }
    };
}
pub(super) use declare;
