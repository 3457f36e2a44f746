//! What the compiler says about the usual mistakes. `TRYBUILD=overwrite` rewrites the expected text.

#[test]
fn compile_errors_name_the_cause_and_the_fix() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
