//! Finds the installed library through pkg-config.

use std::{env, process::Command};

fn pkg_config(arguments: &[&str]) -> String {
    let program = env::var("PKG_CONFIG").unwrap_or_else(|_| "pkg-config".into());
    let output = Command::new(&program)
        .args(arguments)
        .arg(concat!("deltakern >= ", env!("CARGO_PKG_VERSION")))
        .output()
        .unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    assert!(
        output.status.success(),
        "install deltakern, and add its lib/pkgconfig to PKG_CONFIG_PATH:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    // pkg-config escapes the spaces of a path. Here, a line is one word.
    let text = String::from_utf8_lossy(&output.stdout);
    text.trim().split("\\ ").map(|part| part.replace(' ', "\n")).collect::<Vec<_>>().join(" ")
}

fn main() {
    println!("cargo:rerun-if-env-changed=PKG_CONFIG");
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    let is_static = env::var_os("CARGO_FEATURE_STATIC").is_some();
    let libs = pkg_config(if is_static { &["--libs", "--static"] } else { &["--libs"] });
    for flag in libs.lines() {
        if let Some(folder) = flag.strip_prefix("-L") {
            println!("cargo:rustc-link-search=native={folder}");
        } else if let Some(name) = flag.strip_prefix("-l") {
            let kind = if is_static && name == "deltakern" { "static=" } else { "" };
            println!("cargo:rustc-link-lib={kind}{name}");
        }
    }
    // pkg-config leaves a system folder out of the flags, but rustc needs it for an archive.
    let libdir = pkg_config(&["--variable=libdir"]).replace('\n', " ");
    println!("cargo:rustc-link-search=native={libdir}");
    if is_static {
        println!("cargo:rerun-if-changed={libdir}/libdeltakern.a");
    }
    let includedir = pkg_config(&["--variable=includedir"]).replace('\n', " ");
    println!("cargo:rustc-env=DELTAKERN_INCLUDE_DIR={includedir}");
}
