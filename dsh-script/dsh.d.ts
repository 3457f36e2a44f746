// The types for script plugins. They are made from the Rust contracts by `dsh_script::declarations`.

interface Console {
  log(...values: unknown[]): void;
  error(...values: unknown[]): void;
}
declare var console: Console;
declare function setTimeout(callback: () => void, milliseconds?: number): number;
declare function clearTimeout(id: number): void;

declare module "dsh" {
  /** What a plugin's default export gets. It registers things only while that function runs. */
  export interface Context<Config = any> {
    /** The `config` of its row. */
    config: Config;
    /** Those that its row names in `inject`. Any other throws. */
    services: Services;
    /** Adds a tool. The model sees a string as it is, and anything else as JSON. */
    tool<Args = any>(tool: ToolSpec, run: (args: Args, call: Call) => unknown): void;
    /** Adds to the system prompt. */
    section(section: SectionSpec): void;
    /** Adds a slash command, which gets the rest of the line and returns what to show. */
    command(command: CommandSpec, run: (rest: string, agent: AgentInfo) => unknown): void;
    on<Name extends keyof Events>(event: Name, listener: Events[Name]): void;
    /** Runs `run` after each period of at least 10 ms. Runs never overlap. */
    interval(milliseconds: number, run: () => unknown): void;
    /** Runs `run` once. */
    timeout(milliseconds: number, run: () => unknown): void;
    /** Runs `run` when the plugin unloads, the last one first. */
    defer(run: () => unknown): void;
  }

  export interface Call extends CallInfo {
    /** Those in the tool's `uses`. Each call passes the agent's policies, and throws if it fails or is denied. */
    tools: Record<string, (args?: object) => Promise<any>>;
    /** A tool that has `uses` must take the services from here. When it runs again, it gets their logged results. */
    services: Services;
  }

  export type Answer<T> = T | void | Promise<T | void>;

  export interface AgentInfo {
    id: string;
    /** The user or tenant. */
    owner?: string;
    preset?: string;
    /** Its name, if it works inside another agent. */
    subagent?: string;
  }

  export interface CallInfo {
    agent: AgentInfo;
    arguments: any;
    /** Unique in its session. */
    id: string;
    /** The tool. */
    name: string;
    readOnly: boolean;
  }

  export interface ToolSpec {
    /** What the model is told of it. */
    description: string;
    name: string;
    /** The JSON Schema of its arguments, which is that of an object. They are checked before it runs. */
    parameters?: Record<string, any>;
    /** Whether it changes nothing. It then runs beside other calls, and in plan mode. @default false */
    readOnly?: boolean;
    /** How long a call may take. The default is 600. */
    timeoutSeconds?: number;
    /** The agent's tools that it calls through `call.tools`. After a crash or an approval it runs again from the top, and
     * must make the same calls, which give their logged results. So make unique names from `call.id`, and not from `Math.random`. @default [] */
    uses?: string[];
  }

  export interface SectionSpec {
    name: string;
    text: string;
    /** Lower ones come first. The persona has 0, and the default is 50. */
    order?: number;
  }

  export interface CommandSpec {
    description: string;
    /** Without the slash. */
    name: string;
  }

  export interface Events {
    /** A call is about to run. A listener can only object, and one that fails denies it. */
    "tools/pre-execute": (event: CallInfo) => Answer<{
      /** Why a person must approve it. */
      ask?: string;
      /** Why the call must not run. */
      deny?: string;
    }>;
    /** A call has its output, which may be changed. If a listener fails, the output is withheld. */
    "tools/post-execute": (event: {
      call: CallInfo;
      failed: boolean;
      text: string;
    }) => Answer<{
      /** A message for the next step. */
      context?: string;
      /** Replaces the output's text. */
      text?: string;
    }>;
    /** A call has its result. */
    "tools/result": (event: {
      call: CallInfo;
      failed: boolean;
      text: string;
    }) => unknown;
    /** A step is about to open. */
    "agent/pre-step": (event: {
      agent: AgentInfo;
      step: number;
      turn: number;
    }) => Answer<{
      /** A message for this step. */
      context?: string;
    }>;
    /** A turn has nothing left to do. */
    "agent/turn-stopping": (event: {
      agent: AgentInfo;
      step: number;
      turn: number;
    }) => Answer<{
      /** A message that gives the turn a further step. */
      steer?: string;
    }>;
    /** An agent was created or opened. */
    "agent/created": (event: AgentInfo) => unknown;
    /** An agent began or ended its work. */
    "agent/status": (event: {
      agent: AgentInfo;
      running: boolean;
    }) => unknown;
    /** An agent has stopped and closed its session. */
    "agent/disposed": (event: {
      id: string;
    }) => unknown;
  }

  export interface Services {
    agents: {
      /** Gives an agent a further turn. */
      followUp(args: {
        /** The id of an open agent. */
        agent: string;
        text: string;
      }): Promise<null>;
      /** Adds context to an agent's next step, without waking it. */
      inject(args: {
        /** The id of an open agent. */
        agent: string;
        text: string;
      }): Promise<null>;
    };
    storage: {
      /** The value of a key, or null. */
      get(args: {
        key: string;
        owner?: string;
      }): Promise<any>;
      /** All keys, in order. */
      keys(args?: {
        /** The `owner` of an agent, for what is that user's. It is erased with them. */
        owner?: string;
      }): Promise<string[]>;
      /** Removes a key, and says whether it had a value. */
      remove(args: {
        key: string;
        owner?: string;
      }): Promise<boolean>;
      /** Stores a value. */
      set(args: {
        key: string;
        value: any;
        owner?: string;
      }): Promise<null>;
    };
    "web-fetch": {
      /** Reads a page, whatever its status. */
      fetch(args: {
        url: string;
      }): Promise<{
        cutOff: boolean;
        /** @maximum 65535 */
        status: number;
        /** HTML as Markdown, and other text as it is. */
        text: string;
        url: string;
      }>;
    };
    "web-search": {
      /** Finds pages, the best first. */
      search(args: {
        query: string;
        /** The default is 10. @maximum 255 */
        limit?: number;
      }): Promise<{
        snippet: string;
        title: string;
        url: string;
      }[]>;
    };
  }
}
