use cordis::{Context, Registry};

use crate::support::*;

fn filled(ctx: &Context, names: &[&str]) -> Registry<u32> {
    let registry = Registry::new("tool");
    for name in names {
        registry.insert(ctx, name, 0).unwrap();
    }
    registry
}

/// What `ctx` sees, as `name=value`. A lookup by name must agree with the list.
fn seen(registry: &Registry<u32>, ctx: &Context) -> Vec<String> {
    let show = |entry: cordis::Registered<u32>| format!("{}={}", entry.name(), *entry);
    let listed: Vec<_> = registry.list(ctx).into_iter().map(show).collect();
    let found = ["a", "b", "c", "d"].into_iter().filter_map(|name| registry.get(ctx, name));
    assert_eq!(found.map(show).collect::<Vec<_>>(), listed);
    listed
}

#[tokio::test]
async fn a_scope_inherits_and_shadows_and_its_siblings_see_none_of_it() {
    let (root, _) = kernel();
    let registry = filled(&root, &["b", "a"]);
    let (scope, sibling) = (root.scope("scope").unwrap(), root.scope("sibling").unwrap());
    let shadow = registry.insert(&scope, "a", 1).unwrap();
    registry.insert(&scope, "c", 1).unwrap();

    assert_eq!(seen(&registry, &scope.scope("inner").unwrap()), ["a=1", "b=0", "c=1"]);
    assert_eq!(seen(&registry, &sibling), ["a=0", "b=0"]);
    shadow.dispose();
    assert_eq!(seen(&registry, &scope), ["a=0", "b=0", "c=1"]);
}

#[tokio::test]
async fn a_name_is_refused_in_its_scope_until_its_holder_unloads() {
    let (root, _) = kernel();
    let (fiber, ctx) = host(&root);
    let registry = filled(&ctx, &["a"]);
    let error = registry.insert(&root, "a", 1).unwrap_err().to_string();
    assert!(error.starts_with("tool `a` is already registered by `host` at "), "{error}");
    assert_eq!(seen(&registry, &root), ["a=0"]);

    fiber.dispose().await.unwrap();
    assert_eq!(seen(&registry, &root), NOTHING);
    registry.insert(&root, "a", 1).unwrap();
    assert_eq!(labels(&root.fiber()), ["tool a"]);
}

#[tokio::test]
async fn lists_narrow_what_is_inherited_intersect_and_spare_the_scopes_own() {
    let (root, _) = kernel();
    let (registry, scope) = (filled(&root, &["a", "b", "c"]), root.scope("scope").unwrap());
    registry.insert(&scope, "d", 1).unwrap();
    registry.allow(&scope, ["a", "b"]);
    assert_eq!(seen(&registry, &scope), ["a=0", "b=0", "d=1"]);

    let denial = registry.deny(&scope, ["a", "d"]);
    assert_eq!(seen(&registry, &scope), ["b=0", "d=1"]);
    denial.dispose();
    assert_eq!(seen(&registry, &scope), ["a=0", "b=0", "d=1"]);
    assert_eq!(seen(&registry, &root), ["a=0", "b=0", "c=0"]);
}

#[tokio::test]
async fn an_inner_scope_cannot_widen_an_outer_list() {
    let (root, _) = kernel();
    let (registry, outer) = (filled(&root, &["a", "b"]), root.scope("outer").unwrap());
    let inner = outer.scope("inner").unwrap();
    registry.allow(&outer, ["a"]);
    registry.allow(&inner, ["a", "b"]);
    assert_eq!(seen(&registry, &inner), ["a=0"]);
}

#[tokio::test]
async fn a_list_in_no_scope_narrows_what_is_registered_there() {
    let (root, _) = kernel();
    let (registry, scope) = (filled(&root, &["a", "b"]), root.scope("scope").unwrap());
    registry.insert(&scope, "c", 1).unwrap();
    registry.allow(&root, ["a"]);
    assert_eq!(seen(&registry, &root), ["a=0"]);
    assert_eq!(seen(&registry, &scope), ["a=0", "c=1"]);
}

#[tokio::test]
async fn the_late_end_of_an_entry_does_not_remove_its_successor() {
    let ((root, _), gate) = (kernel(), Gate::default());
    let (fiber, ctx) = host(&root);
    let registry = filled(&ctx, &["a"]);
    ctx.defer(Log::default().slow("cleanup", &gate));

    let gone = fiber.dispose();
    registry.insert(&root, "a", 1).unwrap();
    gate.open();
    gone.await.unwrap();
    assert_eq!(seen(&registry, &root), ["a=1"]);
}

#[tokio::test]
async fn roots_that_share_a_registry_see_only_their_own_values_and_lists() {
    let ((one, _), (two, _)) = (kernel(), kernel());
    let (in_one, in_two) = (one.scope("s").unwrap(), two.scope("s").unwrap());
    let registry = filled(&one, &["a", "b"]);
    registry.insert(&two, "a", 2).unwrap();
    registry.insert(&in_one, "c", 1).unwrap();
    registry.deny(&in_one, ["a"]);
    assert_eq!(seen(&registry, &in_one), ["b=0", "c=1"]);
    assert_eq!(seen(&registry, &in_two), ["a=2"]);

    drop(one);
    assert_eq!(seen(&registry, &two), ["a=2"]);
}
