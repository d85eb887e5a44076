//! Macros that declare C's constants and structs, and the test that checks them against C.

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        /// C expressions that hold if the headers agree.
        #[cfg(test)]
        fn constant_claims() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), $name)),*]
        }
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    Self { $($field: default_field!($field),)* }
                }
            }
        )*

        /// C expressions that hold if the headers agree.
        #[cfg(test)]
        fn layout_claims() -> Vec<String> {
            use std::mem::{align_of, size_of};
            let mut claims = Vec::new();
            $(
                let (name, value) = (stringify!($name), $name::default());
                claims.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                claims.push(format!("_Alignof({name}) == {}", align_of::<$name>()));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    let offset = &value.$field as *const _ as usize - &value as *const _ as usize;
                    claims.push(format!("offsetof({name}, {field}) == {offset}"));
                    claims.push(format!("sizeof((({name}*)0)->{field}) == {}", size_of::<$type>()));
                )*
            )*
            claims
        }
    };
}

macro_rules! default_field {
    (struct_size) => {
        std::mem::size_of::<Self>()
    };
    ($other:ident) => {
        // SAFETY: every field is made of numbers and raw pointers.
        unsafe { std::mem::zeroed() }
    };
}

#[test]
fn declarations_match_the_c_headers() {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let mut compiler = Command::new(std::env::var("CC").unwrap_or_else(|_| "cc".into()))
        .args(["-std=c11", "-fsyntax-only", "-I", env!("DELTAKERN_INCLUDE_DIR"), "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <deltakern/deltakern.h>").unwrap();
    for claim in [super::constant_claims(), super::layout_claims()].concat() {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success());
}
